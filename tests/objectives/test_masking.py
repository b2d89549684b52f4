import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from isoflop.errors import UserError
from isoflop.models.noise import Noise
from isoflop.objectives.masking import sample
from isoflop.objectives.mlm import MaskedLM
from isoflop.objectives.rtd import ReplacedTokenDetection


@pytest.fixture(scope="module")
def batch(batch_of):
    return batch_of(np.random.default_rng(0).integers(2, 129, 8000), 128)


@pytest.fixture(scope="module")
def masked(prepare, batch):
    return prepare(MaskedLM(), batch)[0]


def times_chosen(prepared):
    counts = np.zeros(prepared["tokens"].shape, int)
    np.add.at(counts, (np.arange(len(counts))[:, None], prepared["positions"]), prepared["used"])
    return counts


def test_each_example_gets_its_share_of_distinct_ordinary_positions(masked):
    counts, content = times_chosen(masked), masked["content"]
    assert counts.max() == 1
    assert not counts[~content].any()
    assert counts.sum() / content.sum() == pytest.approx(0.15, abs=3e-4)
    assert abs(counts.sum(1) - 0.15 * content.sum(1)).max() < 1


def test_every_position_is_equally_likely(masked):
    counts, offered = times_chosen(masked).sum(0)[1:-1], masked["content"].sum(0)[1:-1]
    assert chisquare(counts, offered * counts.sum() / offered.sum()).pvalue > 0.001


def test_only_chosen_tokens_change_and_they_are_the_targets(masked):
    chosen = times_chosen(masked) == 1
    np.testing.assert_array_equal(masked["masked"][~chosen], masked["tokens"][~chosen])
    np.testing.assert_array_equal(masked["targets"], np.take_along_axis(masked["tokens"], masked["positions"], 1))


def test_bert_masks_80_randomises_10_and_keeps_10(masked, special):
    chosen = times_chosen(masked) == 1
    shown, original = masked["masked"][chosen], masked["tokens"][chosen]
    assert np.mean(shown == special.mask) == pytest.approx(0.8, abs=0.005)
    assert np.mean(shown == original) == pytest.approx(0.1 + 0.1 / 33, abs=0.004)  # a random word may be the original
    words, counts = np.unique(shown[(shown != special.mask) & (shown != original)], return_counts=True)
    assert words.tolist() == list(range(5, 38))
    assert chisquare(counts).pvalue > 0.001


def test_electra_masks_85_and_keeps_the_rest(prepare, batch, special):
    prepared, _ = prepare(ReplacedTokenDetection(), batch)
    chosen = times_chosen(prepared) == 1
    shown, original = prepared["masked"][chosen], batch["tokens"][chosen]
    assert np.mean(shown == special.mask) == pytest.approx(0.85, abs=0.005)
    assert ((shown == special.mask) | (shown == original)).all()


def test_each_step_draws_an_independent_mask(prepare, batch, masked):
    again = times_chosen(prepare(MaskedLM(), batch, step=1)[0])[times_chosen(masked) == 1]
    assert again.mean() == pytest.approx(0.15, abs=0.006)


@pytest.mark.parametrize(("lengths", "tolerance"), [(np.arange(4000) % 120 + 8, 0.001), ([128] * 4000, 0.002)])
def test_whole_words_are_whole_and_keep_the_rate(prepare, batch_of, lengths, tolerance):
    batch = batch_of(lengths, 128)
    counts, content = times_chosen(prepare(MaskedLM(whole_words=True), batch)[0]), batch["content"]
    continues = (content & ~batch["word_starts"])[:, 1:] & content[:, :-1]
    np.testing.assert_array_equal(counts[:, 1:][continues], counts[:, :-1][continues])
    assert counts.max() == 1
    assert not counts[~content].any()
    assert counts.sum() / content.sum() == pytest.approx(0.15, abs=tolerance)


@pytest.mark.parametrize("settings", [{"mask_rate": 0}, {"mask_rate": 15}, {"random_share": 0.6, "kept_share": 0.6}])
def test_impossible_shares_are_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        MaskedLM(**settings)


def test_samples_follow_the_softmax():
    logits = np.random.default_rng(0).normal(size=41).astype(np.float32) + 100
    draws = Noise.of(0, 0, np.arange(100_000)).uniform(2)
    counts = np.bincount(jax.jit(jax.vmap(sample, (None, 0)))(logits, draws))
    assert chisquare(counts, softmax(logits.astype(np.float64)) * counts.sum()).pvalue > 0.001


def test_extreme_draws_never_give_an_impossible_token():
    generator = np.random.default_rng(0)
    logits = np.where(generator.random((2000, 1100)) < 0.1, generator.normal(size=(2000, 1100)), -np.inf)
    draws = generator.choice([0, 1 - 2**-24, 1 - 2**-23, 0.5], (2000, 2))
    tokens = np.asarray(jax.jit(sample)(logits, draws))
    assert tokens.max() < 1100
    assert np.isfinite(logits[np.arange(2000), tokens]).all()
