"""Ways to choose the next token. Their real numbers are traced, so changing one compiles nothing."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import struct

from isoflop.decoding.search import Search, Texts
from isoflop.models.layers import gather

BLOCK = 128  # words


class OneText:
    """Grows one text for each prompt."""

    beams = 1

    def rank(self, search: Search, logits: jax.Array) -> jax.Array:
        """[batch, words] -> [batch, words], of which the highest is taken."""
        raise NotImplementedError

    def advance(self, search: Search, logits: jax.Array) -> Search:
        token = _highest(self.rank(search, logits[:, 0]), 1)[1]
        found = search.found
        found = replace(
            found, tokens=found.tokens.at[..., search.count].set(token), lengths=found.lengths + search.open[:, None]
        )
        return replace(search, last=token, found=found, open=search.open & ~search.stops(token)[:, 0])


@struct.dataclass
class Greedy(OneText):
    """The likeliest token."""

    def rank(self, search: Search, logits: jax.Array) -> jax.Array:
        return logits


@struct.dataclass
class Sampling(OneText):
    """Draws from softmax(logits / temperature), cut to its `top_k` tokens and then to a mass of `top_p`."""

    temperature: float = 1.0
    top_k: int | None = struct.field(pytree_node=False, default=None)
    top_p: float | None = None

    def candidates(self, logits: jax.Array) -> jax.Array:
        """The logits [batch, words] that are drawn from: minus infinity for the tokens that are cut."""
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            # Slicing the last one off would turn XLA's quick selection into a full sort.
            least = jax.lax.top_k(logits, self.top_k)[0].min(-1, keepdims=True)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        if self.top_p is not None:
            logits = jnp.where(_nucleus(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
        return logits

    def rank(self, search: Search, logits: jax.Array) -> jax.Array:
        uniform = jnp.maximum(search.noise.fold(search.count).uniform(logits.shape[-1]), 2**-25)
        return self.candidates(logits) - jnp.log(-jnp.log(uniform))  # the Gumbel-max trick


def _nucleus(probabilities: jax.Array, mass: float) -> jax.Array:
    """bool [batch, words]: the fewest tokens that hold `mass` (Holtzman et al. 2020).

    Sorting a vocabulary takes longer than a small model's step. Positive floats are ordered like their bits, so the
    least probability that is kept can be found a bit at a time.
    """

    def below(edge: jax.Array) -> jax.Array:
        return jnp.where(probabilities < edge, probabilities, 0).sum(-1, keepdims=True)

    def try_bit(index: int, bits: jax.Array) -> jax.Array:
        higher = bits | (1 << 29 - index)
        return jnp.where(below(higher.view(jnp.float32)) <= 1 - mass, higher, bits)

    edge = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((len(probabilities), 1), jnp.int32)).view(jnp.float32)
    on_edge = probabilities == edge  # of equals, the last are kept, as by Transformers' sort
    kept = (probabilities > edge) | (on_edge & (below(edge) + on_edge.cumsum(-1) * edge > 1 - mass))
    best = jnp.arange(kept.shape[-1]) == jnp.argmax(probabilities, axis=-1, keepdims=True)
    return jnp.where(kept.any(-1, keepdims=True), kept, best)


@struct.dataclass
class Beam:
    """Transformers' beam search. A finished text scores its log-probability / length ** `length_penalty`."""

    beams: int = struct.field(pytree_node=False, default=4)
    length_penalty: float = 1.0

    def advance(self, search: Search, logits: jax.Array) -> Search:
        batch, beams, _ = logits.shape
        # So many that a full set of beams is left even if all the end tokens are among them.
        wanted = beams * (1 + len(search.ends))
        highest, words = _highest(logits, wanted)
        best = highest.max(-1, keepdims=True)
        normalizer = jnp.log(jnp.exp(logits - best).sum(-1, keepdims=True))
        totals = search.growing.scores[..., None] + (highest - best - normalizer)
        scores, chosen = jax.lax.top_k(totals.reshape(batch, -1), wanted)
        parents, tokens = chosen // words.shape[-1], gather(words.reshape(batch, -1), chosen)
        grown = gather(search.growing.tokens, parents).at[..., search.count].set(tokens)
        lengths, stops = jnp.full_like(tokens, search.count + 1), search.stops(tokens)
        growing, kept = _best(Texts(grown, lengths, jnp.where(stops, -jnp.inf, scores)), beams)

        divisor = (search.count + 1.0) ** self.length_penalty
        finishes = stops & search.open[:, None] & (jnp.arange(stops.shape[1]) < beams)
        finished = Texts(grown, lengths, jnp.where(finishes, scores / divisor, -jnp.inf))
        found, _ = _best(jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), search.found, finished), beams)
        # A row ends once its best growing text, scored at its present length, would not be among those found.
        promising = growing.scores[:, 0] / divisor > found.scores[:, -1]
        last, parents = gather(tokens, kept), gather(parents, kept)
        return replace(search, open=search.open & promising, last=last, parents=parents, growing=growing, found=found)


def _highest(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`top_k` over the last axis, but quicker: it looks only into the blocks that have the highest maxima."""
    *rows, size = logits.shape
    if size < count * BLOCK:
        return jax.lax.top_k(logits, min(count, size))  # type: ignore[return-value]
    blocks = jnp.pad(logits, [(0, 0)] * len(rows) + [(0, -size % BLOCK)], constant_values=-jnp.inf)
    blocks = blocks.reshape(*rows, -1, BLOCK)
    chosen = jnp.sort(jax.lax.top_k(blocks.max(-1), count)[1])  # in order, so that the first of equals wins
    values, places = jax.lax.top_k(jnp.take_along_axis(blocks, chosen[..., None], -2).reshape(*rows, -1), count)
    return values, BLOCK * jnp.take_along_axis(chosen, places // BLOCK, -1) + places % BLOCK


def _best(texts: Texts, count: int) -> tuple[Texts, jax.Array]:
    """The best of each row, and where they stood [batch, count]."""
    places = jax.lax.top_k(texts.scores, count)[1]
    return jax.tree.map(lambda part: gather(part, places), texts), places
