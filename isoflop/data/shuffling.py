"""Randomness that is a pure function of a seed and an index, so that any batch can be made without those before it."""

from functools import lru_cache

import numpy as np

FEISTEL_ROUNDS = 6
BLOCK = 1024  # indices are shuffled so many at a time, which takes hardly longer than a batch's


def random_bits(*keys: int | np.ndarray) -> np.ndarray:
    """uint64 [n]: a hash of the keys, which are whole numbers or [n] arrays of them. The mixer is SplitMix64's."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = (state ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state


def random_below(limit: int | np.ndarray, *keys: int | np.ndarray) -> np.ndarray:
    """int64 [n]: a number from 0 to `limit` - 1 for each set of keys."""
    return (random_bits(*keys) >> 1).astype(np.int64) % limit


def shuffled(indices: np.ndarray, count: int, seed: int) -> np.ndarray:
    """int64 [n]: the item at each of `indices` [n] in an endless series of fresh permutations of `count` items."""
    blocks, places = np.divmod(np.asarray(indices, np.int64), BLOCK)
    distinct, which = np.unique(blocks, return_inverse=True)
    items = np.array([_shuffled_block(block, count, seed) for block in distinct.tolist()], np.int64)
    return items.reshape(-1, BLOCK)[which, places]


@lru_cache(maxsize=256)
def _shuffled_block(block: int, count: int, seed: int) -> np.ndarray:
    """A Feistel network permutes the numbers below a power of two, and again those that land past `count`."""
    epochs, places = np.divmod(block * BLOCK + np.arange(BLOCK), count)
    keys = random_bits(seed, epochs)
    half = max(((count - 1).bit_length() + 1) // 2, 1)
    low_bits = (1 << half) - 1
    items = places.astype(np.uint64)
    pending = np.arange(len(items))
    while len(pending):
        left, right, key = items[pending] >> half, items[pending] & low_bits, keys[pending]
        for step in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (random_bits(key + ((right << 3) + step)) & low_bits)
        items[pending] = (left << half) | right
        pending = pending[items[pending] >= count]
    return items.astype(np.int64)
