"""The loop that writes a token at a time. It knows a model only as a step function and that function's cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from isoflop.models.noise import Noise

Cache = TypeVar("Cache")
# (cache, tokens [batch, beams], the beam that each continues [batch, beams]) -> (logits [batch, beams, words], cache)
Step = Callable[[Cache, jax.Array, jax.Array], tuple[jax.Array, Cache]]


@struct.dataclass
class Texts:
    tokens: jax.Array  # int [batch, beams, room]
    lengths: jax.Array  # int [batch, beams]
    scores: jax.Array  # [batch, beams]; minus infinity for an empty place


@struct.dataclass
class Search:
    limits: jax.Array  # int [batch]: the most tokens that each row may get
    ends: jax.Array  # int [end tokens]
    noise: Noise  # [batch]
    count: jax.Array  # int []: steps so far
    open: jax.Array  # bool [batch]: more steps could change the row's result
    last: jax.Array  # int [batch, beams]: what the model reads next
    parents: jax.Array  # int [batch, beams]: the beam that each of those continues
    growing: Texts  # of a beam search
    found: Texts  # the result so far, best first

    @classmethod
    def of(cls, last: np.ndarray, limits: np.ndarray, ends: np.ndarray, noise: Noise, beams: int) -> "Search":
        """Before the first step, which reads `last` [batch]. It has no room for tokens yet."""
        zeros = np.zeros((len(last), beams), np.int32)
        empty = Texts(zeros[..., None][..., :0], zeros, np.full(zeros.shape, -np.inf, np.float32))  # type: ignore
        # The beams start out alike, so only one of them counts.
        growing = replace(empty, scores=jnp.asarray(np.where(np.arange(beams) == 0, 0, empty.scores)))
        return cls(limits, ends, noise, np.int32(0), limits > 0, zeros + last[:, None], zeros, growing, empty)  # type: ignore

    def with_more_room(self, more: int) -> "Search":
        def extend(texts: Texts) -> Texts:
            return replace(texts, tokens=jnp.asarray(np.pad(texts.tokens, ((0, 0), (0, 0), (0, more)))))

        return replace(self, growing=extend(self.growing), found=extend(self.found))

    def stops(self, tokens: jax.Array) -> jax.Array:
        """Whether each of this step's `tokens` [batch, candidates] would be the last of its text."""
        return (tokens[..., None] == self.ends).any(-1) | (self.count + 1 >= self.limits[:, None])


class Strategy(Protocol):
    @property
    def beams(self) -> int: ...

    def advance(self, search: Search, logits: jax.Array) -> Search:
        """Takes in one step's logits [batch, beams, words]."""


def run(strategy: Strategy, step: Step, cache: Cache, search: Search, until: jax.Array | int) -> tuple[Cache, Search]:
    """Steps on until every row has ended, or `until` steps have been taken in all."""

    def goes_on(state: tuple[Cache, Search]) -> jax.Array:
        return state[1].open.any() & (state[1].count < until)

    def advance(state: tuple[Cache, Search]) -> tuple[Cache, Search]:
        cache, search = state
        logits, cache = step(cache, search.last, search.parents)
        return cache, replace(strategy.advance(search, logits), count=search.count + 1)

    return jax.lax.while_loop(goes_on, advance, (cache, search))
