"""The key-value cache. Each attention keeps its keys and values in Flax's "cache" collection, a token to a slot.

Slots fill in order, and say nothing about a token's place in its text: a `Cursor` does. So padding takes no position,
and the beams of a search are just several queries that share one row of slots, each seeing its own ancestors. Nothing
is stored twice, and nothing moves when beams are reordered.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from isoflop.models.config import ModelConfig

# Keys are [batch, key heads, head width, slots] and values [..., slots, head width], as attention's products read them.
SLOT_AXES = {"keys": -1, "values": -2}


@struct.dataclass
class Cursor:
    """Where the tokens that a decoder is reading stand among those that it has read."""

    slot: jax.Array  # int []: the first of the slots that they take
    positions: jax.Array  # int [batch, slots]: of each slot's token, in its own text
    visible: jax.Array  # bool [batch, queries, slots]

    @property
    def own_positions(self) -> jax.Array:
        """int [batch, queries]"""
        return jax.lax.dynamic_slice_in_dim(self.positions, self.slot, self.visible.shape[1], axis=1)

    @property
    def distances(self) -> jax.Array:
        """int [batch, queries, slots]: how far each slot's token lies behind each query."""
        return self.own_positions[:, :, None] - self.positions[:, None]


def empty_cache(config: ModelConfig, batch: int, slots: int) -> dict[str, Any]:
    """A backbone's "cache" collection. Attention over an encoder's output adds its own part when it first runs."""
    # XLA would reshape axes of size 1 away at every step, and copy the whole cache to do so.
    rows, width = [size for size in (batch, config.key_heads) if size > 1], config.width_per_head
    shapes = {"keys": (*rows, width, slots), "values": (*rows, slots, width)}
    layers = config.layers if config.architecture == "decoder" else config.decoder_layers or config.layers

    def entries() -> dict[str, jax.Array]:
        return {name: jnp.zeros(shape, config.kernels.dtype) for name, shape in shapes.items()}

    return {"decoder": {str(layer): {"attention": entries()} for layer in range(layers)}}


def with_more_slots(cache: dict[str, Any], more: int) -> dict[str, Any]:
    def extend(path: jax.tree_util.KeyPath, kept: jax.Array) -> jax.Array:
        *_, attention, name = (part.key for part in path)
        widths = [(0, more * (axis == SLOT_AXES[name])) for axis in range(-kept.ndim, 0)]
        return jnp.pad(kept, widths) if attention == "attention" else kept

    return jax.tree.map_with_path(extend, cache)
