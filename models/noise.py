"""Random numbers for corruption, sampling and dropout.

Each number is a hash of the seed, the example's index in the run, a name, and the element's coordinates. So it does
not depend on the device count, the micro-batch or the padding, and it costs a few integer operations that fuse into
their consumer, where `jax.random` would cost as much as a small matrix product.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

GOLDEN_RATIO = np.uint32(0x9E3779B9)


@jax.jit  # one call to trace, and not ten operations
def _mix(state: jax.Array, coordinate: jax.Array | int) -> jax.Array:
    """Steps a Weyl sequence and scrambles it with MurmurHash3's finaliser."""
    bits = state + jnp.asarray(coordinate, jnp.uint32) * GOLDEN_RATIO
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


@struct.dataclass
class Noise:
    states: jax.Array  # uint32 [batch, ...], one stream each

    @classmethod
    def of(cls, seed: jax.Array | int, step: jax.Array | int, rows: jax.Array) -> "Noise":
        """Streams for the examples at `rows` [batch] of a step's whole batch."""
        return cls(_mix(_mix(_mix(GOLDEN_RATIO, seed), step), rows))  # type: ignore[arg-type]

    def fold(self, name: str | int | jax.Array) -> "Noise":
        """Independent streams for the use called `name`."""
        return Noise(_mix(self.states, np.uint32(zlib.crc32(name.encode())) if isinstance(name, str) else name))  # type: ignore[arg-type]

    def split(self, coordinates: int | jax.Array) -> "Noise":
        """Adds an axis of streams: as many as an int says, or one for each of the given coordinates."""
        indices = jnp.arange(coordinates) if isinstance(coordinates, int) else coordinates
        return Noise(_mix(self.states[..., None], indices + 1))

    def uniform(self, *shape: int) -> jax.Array:
        """float32 [batch, *shape] in [0, 1)."""
        if shape:
            return self.split(shape[0]).uniform(*shape[1:])
        return (self.states >> 8).astype(jnp.int32) * np.float32(2**-24)


def fold(noise: Noise | None, name: str | int | jax.Array) -> Noise | None:
    """`Noise.fold`, where None stands for evaluation."""
    return None if noise is None else noise.fold(name)


def dropout(values: jax.Array, rate: float, noise: Noise | None, positions: jax.Array) -> jax.Array:
    """Dropout on `values` [batch, ..., length, features], whose rows are at `positions` [batch or 1, length]."""
    if noise is None or rate == 0:
        return values
    for size in values.shape[1:-2]:
        noise, positions = noise.split(size), positions[:, None]
    kept = noise.split(positions).split(values.shape[-1]).states >= np.uint32(rate * (2**32 - 1))
    return jnp.where(kept, values * (1 / (1 - rate)), 0)
