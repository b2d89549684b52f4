"""The one attention: over the sequence itself or over an encoder's output."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from isoflop.models.cache import SLOT_AXES
from isoflop.models.config import ModelConfig
from isoflop.models.kernels import Visibility, attend
from isoflop.models.layers import Dense
from isoflop.models.noise import Noise, dropout
from isoflop.models.positions import rotate


@struct.dataclass
class Layout:
    """How queries and keys stand to each other."""

    visibility: Visibility
    rotary: jax.Array | None = None  # [length, 2, head width / 2]
    bias: jax.Array | None = None  # [length, length, heads]; with a cache, [batch, queries, slots, heads or 1]
    slot: jax.Array | int | None = None  # where the source goes in the cache; None for no cache


class Attention(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,  # [batch, queries, width]
        source: jax.Array | None,  # [batch, keys, width]; None if the cache has all of it
        positions: jax.Array,  # [batch or 1, queries]
        layout: Layout,
        noise: Noise | None,
    ) -> jax.Array:
        config, width = self.config, self.config.width_per_head

        def project(name: str, vectors: jax.Array, heads: int, gain: float = 1.0) -> jax.Array:
            projected = Dense(config, heads * width, gain=gain, name=name)(vectors)
            return projected.reshape(*vectors.shape[:2], heads, width)

        # A model that does not scale its scores starts with that factor in its query weights.
        scale, gain = (width**-0.5, 1.0) if config.scale_attention else (1.0, width**-0.5)
        queries = project("query", inputs, config.heads, gain) * scale
        cached = layout.slot is not None
        if source is not None:
            keys = project("key", source, config.key_heads)
            values = project("value", source, config.key_heads)
            if layout.rotary is not None:
                turns = layout.rotary[positions]
                queries, keys = rotate(queries, turns), rotate(keys, turns if cached else layout.rotary[None])
            if cached:
                self._keep(layout.slot, keys, values)
        if cached:
            keys, values = self._kept("keys", len(inputs)), self._kept("values", len(inputs))
        bias = None if layout.bias is None else jnp.moveaxis(layout.bias if cached else layout.bias[positions], -1, 1)
        drop = None
        if noise is not None and config.attention_dropout:
            drop = partial(dropout, rate=config.attention_dropout, noise=noise, positions=positions)
        attended = attend(queries, keys, values, positions, layout.visibility, bias, drop, config.kernels)
        return Dense(config, config.width, name="output")(attended.reshape(*inputs.shape[:2], -1))

    def _keep(self, slot: Any, *entries: jax.Array) -> None:
        for (name, axis), new in zip(SLOT_AXES.items(), entries, strict=True):
            new = jnp.moveaxis(new, 1, axis).astype(self.config.kernels.dtype)
            kept: Any = self.get_variable("cache", name)
            if kept is not None:
                new = jax.lax.dynamic_update_slice_in_dim(
                    kept, new.reshape(kept.shape[:-2] + new.shape[-2:]), slot, axis
                )
            self.put_variable("cache", name, new)

    def _kept(self, name: str, batch: int) -> jax.Array:
        """[batch, slots, key heads, head width]"""
        kept: Any = self.get_variable("cache", name)
        return jnp.moveaxis(kept.reshape(batch, -1, *kept.shape[-2:]), SLOT_AXES[name], 1)
