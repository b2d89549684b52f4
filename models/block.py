"""The one Transformer block."""

from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from isoflop.models.attention import Attention, Layout
from isoflop.models.config import ModelConfig
from isoflop.models.kernels import Visibility, recomputed
from isoflop.models.layers import Dense, Norm, activate, gather
from isoflop.models.noise import Noise, dropout, fold


@struct.dataclass
class Memory:
    """An encoder's output, for a decoder to attend to."""

    hidden: jax.Array | None  # [batch, source length, width]; None once its keys and values are in the cache
    mask: jax.Array  # bool [batch, source length]


class FeedForward(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, inputs: jax.Array, positions: jax.Array, noise: Noise | None) -> jax.Array:
        config = self.config

        def activated(up: jax.Array, gate: jax.Array | None = None) -> jax.Array:
            return activate(config.activation, up) if gate is None else up * activate(config.activation, gate)

        names = ("up", "gate") if config.gated else ("up",)
        parts = [Dense(config, config.feed_forward_width, name=name)(inputs) for name in names]
        inner = recomputed(activated, config.kernels)(*parts)
        if config.extra_dropout:
            inner = dropout(inner, config.dropout, noise, positions)
        return Dense(config, config.width, name="down")(inner)


class Block(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        hidden: jax.Array,  # [batch, length, width]
        layout: Layout,
        memory: Memory | None,
        noise: Noise | None,
        normed: jax.Array | bool | None = None,  # the input has just left a norm, and needs no other
        at: jax.Array | None = None,  # [batch, chosen]: the only positions whose output is wanted
        positions: jax.Array | None = None,  # [batch, length]: with a cache, each token's place in its text
    ) -> jax.Array:
        config = self.config
        if positions is None:
            # NumPy's, by which attention knows while tracing that the queries are in order.
            positions = cast(jax.Array, np.arange(hidden.shape[1])[None]) if at is None else at

        def enter(name: str, hidden: jax.Array) -> jax.Array:
            return Norm(config, name=f"{name}_norm")(hidden) if config.norm_first else hidden

        def leave(name: str, hidden: jax.Array, update: jax.Array) -> jax.Array:
            hidden += dropout(update, config.dropout, fold(noise, f"{name} output"), positions)
            return hidden if config.norm_first else Norm(config, name=f"{name}_norm")(hidden)

        source = enter("attention", hidden)
        if normed is not None:
            source = jnp.where(normed, hidden, source)
        attention = Attention(config, name="attention")
        update = attention(gather(source, at), source, positions, layout, fold(noise, "attention"))
        hidden = leave("attention", gather(hidden, at), update)

        if memory is not None:
            attention = Attention(config, name="cross_attention")
            layout = Layout(Visibility(memory.mask), slot=None if layout.slot is None else 0)
            inputs = enter("cross_attention", hidden)
            update = attention(inputs, memory.hidden, positions, layout, fold(noise, "cross_attention"))
            hidden = leave("cross_attention", hidden, update)

        feed_forward = FeedForward(config, name="feed_forward")
        update = feed_forward(enter("feed_forward", hidden), positions, fold(noise, "feed_forward"))
        return leave("feed_forward", hidden, update)
