"""Several texts in one row, which an encoder reads as if each were alone.

The mask of such a row is no bool. It numbers each token's text from 1, and is 0 on padding.
"""

import jax
import jax.numpy as jnp

TOKENS_PER_TEXT = 8


def is_packed(mask: jax.Array) -> bool:
    return mask.dtype != bool


def most_texts(length: int) -> int:
    """In one row."""
    return max(1, length // TOKENS_PER_TEXT)


def members(mask: jax.Array) -> jax.Array:
    """bool [batch, texts, length]: each text's tokens. A row that is not packed has one text."""
    return mask[:, None] == 1 + jnp.arange(most_texts(mask.shape[1]) if is_packed(mask) else 1)[:, None]


def own_positions(mask: jax.Array) -> jax.Array:
    """int [batch, length]: each token's place in its text."""
    return jnp.tril(mask[:, :, None] == mask[:, None], -1).sum(-1)
