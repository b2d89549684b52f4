"""The one attention: over the sequence itself or over an encoder's output."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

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
    bias: jax.Array | None = None  # [length, length, heads]


class Attention(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,  # [batch, queries, width]
        source: jax.Array,  # [batch, keys, width]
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
        keys = project("key", source, config.key_heads)
        values = project("value", source, config.key_heads)
        if layout.rotary is not None:
            queries, keys = rotate(queries, layout.rotary[positions]), rotate(keys, layout.rotary[None])
        bias = None if layout.bias is None else jnp.moveaxis(layout.bias[positions], -1, 1)
        drop = None
        if noise is not None and config.attention_dropout:
            drop = partial(dropout, rate=config.attention_dropout, noise=noise, positions=positions)
        attended = attend(queries, keys, values, positions, layout.visibility, bias, drop, config.kernels)
        return Dense(config, config.width, name="output")(attended.reshape(*inputs.shape[:2], -1))
