"""Rotary positions and T5's relative position buckets."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from isoflop.models.config import ModelConfig
from isoflop.models.layers import initializer


def rotary_table(config: ModelConfig, base: float, length: int) -> jax.Array:
    """Cosines and sines [length, 2, head width / 2] of each position's angles."""
    width = config.width_per_head
    frequencies = 1 / np.float32(base) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    if scaling := config.rotary_scaling:
        turns = scaling.original_length * frequencies / (2 * math.pi)
        low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / scaling.factor
    angles = np.arange(length, dtype=np.float32)[:, None] * frequencies
    return jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=1))


def rotate(vectors: jax.Array, table: jax.Array) -> jax.Array:
    """Turns `vectors` [batch, length, heads, head width] by table rows [batch or 1, length, 2, head width / 2]."""
    cosines, sines = table[:, :, None, 0], table[:, :, None, 1]
    first, second = jnp.split(vectors, 2, axis=-1)
    return jnp.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=-1)


def relative_buckets(config: ModelConfig, length: int, causal: bool) -> np.ndarray:
    """int [queries, keys]"""
    return _buckets(config, np.arange(length) - np.arange(length)[:, None], causal)


def _buckets(config: ModelConfig, ahead: np.ndarray, causal: bool) -> np.ndarray:
    """A bucket for each near distance, and ever wider buckets for far ones."""
    buckets = config.relative_buckets if causal else config.relative_buckets // 2
    distance = np.maximum(-ahead, 0) if causal else abs(ahead)
    near = buckets // 2
    # float32 as in T5 itself, since a distance on a bucket's edge is decided by rounding.
    spread = np.log(np.maximum(distance, 1).astype(np.float32) / near) / math.log(config.relative_distance / near)
    far = np.minimum(near + (spread * (buckets - near)).astype(int), buckets - 1)
    return np.where(distance < near, distance, far) + (0 if causal else buckets * (ahead > 0))


class RelativeBias(nn.Module):
    config: ModelConfig
    causal: bool

    @nn.compact
    def __call__(self, length: int, behind: jax.Array | None = None) -> jax.Array:
        """[queries, keys, heads], or [..., heads] for keys that lie `behind` [...] their queries."""
        config = self.config
        table = self.param("table", initializer(config, config.width), (config.relative_buckets, config.heads))
        if behind is None:
            return table[relative_buckets(config, length, self.causal)]
        by_distance = table[_buckets(config, -np.arange(config.relative_distance + 1), self.causal)]
        return by_distance[jnp.clip(behind, 0, config.relative_distance)]
