"""Strategies on step functions whose right answers are known."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from isoflop.decoding.comparison import distinct_share
from isoflop.decoding.search import Search, run
from isoflop.decoding.strategies import Beam, Greedy, Sampling, _highest
from isoflop.models.noise import Noise


def on_a_chain(strategy, table, first, limit, ends=(0,)):
    """Decodes a Markov chain, in which `table[token]` are the logits after `token`."""
    noise = Noise.of(0, 0, jnp.arange(len(first)))
    search = Search.of(np.int32(first), np.full(len(first), limit), np.int32(ends), noise, strategy.beams)
    table = jnp.asarray(table, jnp.float32)
    go = jax.jit(lambda search: run(strategy, lambda _, last, parents: (table[last], None), None, search, limit)[1])
    return jax.device_get(go(search.with_more_room(limit)))


def kept_by_definition(logits, temperature, top_k, top_p):
    order = np.argsort(-logits)[:top_k]
    probabilities = special.softmax(np.float64(logits[order]) / temperature)
    return sorted(order[probabilities.cumsum() - probabilities < (top_p or np.inf)])


def test_the_loop_stops_when_every_row_has_met_one_of_the_ends():
    counting_down = np.eye(9, k=-1)
    search = on_a_chain(Greedy(), counting_down, [3, 8, 5], limit=50, ends=(0, 5))
    assert search.found.lengths[:, 0].tolist() == [3, 3, 5]
    assert search.count == 5


@pytest.mark.parametrize(("words", "count"), [(128, 1), (1000, 1), (1025, 8), (32128, 8)])
def test_the_highest_by_blocks_are_those_of_a_stable_sort(words, count):
    logits = np.random.default_rng(words).standard_normal((3, 4, words), np.float32)
    logits[1] = logits[1].round()  # many ties
    logits[2, :, 3:-1] = -np.inf  # fewer words than are asked for, one of them in the last block
    values, found = jax.jit(_highest, static_argnums=1)(logits, count)
    wanted = np.argsort(-logits, kind="stable")[..., :count]
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(values, np.take_along_axis(logits, wanted, -1))


@pytest.mark.parametrize("penalty", [0.0, 2.0])
def test_a_beam_as_wide_as_all_texts_finds_the_best_of_them(penalty):
    table = special.log_softmax(np.random.default_rng(0).normal(size=(3, 3)), axis=1)
    texts = [(*words, 0) for length in range(3) for words in itertools.product((1, 2), repeat=length)]
    texts += itertools.product((1, 2), repeat=3)
    scores = {text: table[(1, *text[:-1]), text].sum() / len(text) ** penalty for text in texts}
    found = on_a_chain(Beam(len(texts), penalty), table, [1], limit=3).found
    ranked = sorted(scores.values(), reverse=True)
    np.testing.assert_allclose(found.scores[0], ranked, rtol=1e-5)
    own = [scores[tuple(ids[:length])] for ids, length in zip(found.tokens[0], found.lengths[0], strict=True)]
    np.testing.assert_allclose(own, ranked, rtol=1e-5)


CUTS = [(1.0, 5, None), (0.7, None, 0.9), (1.5, 12, 0.6), (1.0, None, 1e-9)]


@pytest.mark.parametrize("cut", CUTS)
def test_candidates_follow_the_definition(cut):
    logits = np.random.default_rng(0).normal(0, 2, (50, 300)).astype(np.float32)
    kept = np.isfinite(jax.jit(Sampling.candidates)(Sampling(*cut), logits))
    assert [np.flatnonzero(row).tolist() for row in kept] == [kept_by_definition(row, *cut) for row in logits]


@pytest.mark.parametrize("cut", [*CUTS[:3], (1.0, 1000, 1.0)])
def test_draws_have_the_right_frequencies(cut):
    logits = np.random.default_rng(0).normal(size=20)
    draws = on_a_chain(Sampling(*cut), np.tile(logits, (20, 1)), [0] * 10_000, limit=2, ends=(-1,)).found.tokens[:, 0]
    kept = kept_by_definition(logits, *cut)
    assert np.unique(draws).tolist() == kept
    chances = special.softmax(logits[kept] / cut[0])
    assert stats.chisquare(np.bincount(draws.ravel())[kept], chances * draws.size).pvalue > 0.001
    # Steps are independent.
    assert stats.binomtest(int(np.sum(draws[:, 0] == draws[:, 1])), len(draws), chances @ chances).pvalue > 0.001


@pytest.mark.peer
@pytest.mark.parametrize("cut", [*CUTS, (1.0, 50, None), (1.0, None, 0.5)])
def test_candidates_equal_those_of_transformers(cut):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits = np.random.default_rng(0).normal(0, 4, (40, 32_128)).astype(np.float32)
    expected = transformers.TemperatureLogitsWarper(cut[0])(None, torch.tensor(logits))
    for warper, value in zip((transformers.TopKLogitsWarper, transformers.TopPLogitsWarper), cut[1:], strict=True):
        expected = warper(value)(None, expected) if value else expected
    assert np.array_equal(np.isfinite(jax.jit(Sampling.candidates)(Sampling(*cut), logits)), expected.isfinite())


def test_equal_tokens_are_split_by_top_p_and_not_by_top_k():
    logits = jnp.zeros((1, 4))
    assert np.isfinite(Sampling(top_p=0.4).candidates(logits)).tolist() == [[False, False, True, True]]
    assert np.isfinite(Sampling(top_k=2).candidates(logits)).all()


def test_distinct_runs():
    assert distinct_share([[1, 2, 1, 2, 1, 2]], 3) == 2 / 4
    assert distinct_share([[1, 2, 3], [2, 3, 4]], 2) == 3 / 4
    assert distinct_share([[], []], 2) == 1 / 2
