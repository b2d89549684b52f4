"""Choosing the positions to predict, and hiding them."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.layers import gather
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch


def choose(batch: Batch, rate: float, whole_words: bool, noise: Noise) -> tuple[jax.Array, jax.Array]:
    """Distinct positions [batch, slots], and which of those slots are in use.

    Each example gets `rate` of its own tokens, rounded up or down at random so that the rate is exact on average.
    """
    content = batch["content"]
    length = content.shape[1]
    slots = math.ceil(round(rate * length, 6))
    quota = (rate * content.sum(1) + noise.fold("quota").uniform())[:, None]
    index = jnp.broadcast_to(jnp.arange(length), content.shape)
    # A unit is a token or a word, and is known by its first position. Its tokens share a draw, so they sort together.
    units = index
    if whole_words:
        follows_content = jnp.roll(content, 1, axis=1)
        units = jax.lax.cummax(jnp.where(batch["word_starts"] | ~content | ~follows_content, index, 0), axis=1)
    draws = jnp.where(content, gather(noise.fold("order").uniform(length), units), 2.0)
    order = jnp.argsort(draws, axis=1, stable=True)
    used = index + 1 <= quota
    if whole_words:
        units = gather(units, order)
        first = jax.lax.cummax(jnp.where(units != jnp.roll(units, 1, axis=1), index, 0), axis=1)
        last = jax.lax.cummin(jnp.where(units != jnp.roll(units, -1, axis=1), index, length - 1), axis=1, reverse=True)
        # The word that straddles the quota is taken if most of it lies inside, and if there are slots for it.
        used = ((first + last) / 2 + 1 <= quota) & (last < slots)
    return order[:, :slots], (used & gather(content, order))[:, :slots]


def put(tokens: jax.Array, positions: jax.Array, used: jax.Array, values: jax.Array) -> jax.Array:
    """`tokens` [batch, length] with `values` [batch, slots] written at the positions in use."""
    values = jnp.where(used, values, gather(tokens, positions))
    return jnp.put_along_axis(tokens, positions, values.astype(tokens.dtype), axis=1, inplace=False)


def random_words(special: SpecialTokens, draws: jax.Array) -> jax.Array:
    """Turns uniform draws into ids of ordinary tokens."""
    ordinary = np.setdiff1d(np.arange(special.vocabulary_size, dtype=np.int32), special.all)
    return jnp.take(ordinary, (draws * len(ordinary)).astype(jnp.int32), mode="clip")


def sample(logits: jax.Array, draws: jax.Array) -> jax.Array:
    """Tokens [...] drawn from softmax(logits [..., vocabulary]) with two uniform draws each [..., 2]. No gradient.

    It draws a block of the vocabulary and then a token in that block, which needs no random number for each entry.
    """
    logits = jax.lax.stop_gradient(logits)
    size = logits.shape[-1]
    block = 2 ** math.ceil(math.log2(size) / 2)
    masses = jnp.exp(logits - logits.max(-1, keepdims=True))
    masses = jnp.pad(masses, [(0, 0)] * (logits.ndim - 1) + [(0, -size % block)])
    masses = masses.reshape(*logits.shape[:-1], -1, block)
    outer = _invert(masses.sum(-1), draws[..., 0])
    inner = _invert(jnp.take_along_axis(masses, outer[..., None, None], axis=-2)[..., 0, :], draws[..., 1])
    return outer * block + inner


def _invert(masses: jax.Array, draws: jax.Array) -> jax.Array:
    """The index at which the running sum of `masses` passes `draws` of their total."""
    running = jnp.cumsum(masses, axis=-1)
    # XLA sums in blocks, so rounding can move the running sum at an entry that has no mass.
    reached = (running - masses <= draws[..., None] * running[..., -1:]) & (masses > 0)
    return jnp.max(jnp.where(reached, jnp.arange(masses.shape[-1]), 0), axis=-1)
