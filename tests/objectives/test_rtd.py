"""Replaced-token detection, and the ablations that share its generator."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from isoflop.errors import UserError
from isoflop.models.backbones import Encoder
from isoflop.models.heads import DiscriminatorHead
from isoflop.models.presets import preset
from isoflop.objectives.all_tokens_mlm import AllTokensMLM
from isoflop.objectives.electra_15 import Electra15
from isoflop.objectives.mlm import MaskedLM
from isoflop.objectives.replace_mlm import ReplaceMLM
from isoflop.objectives.rtd import ReplacedTokenDetection

FAVOURITE = 7


@pytest.fixture
def rigged(trial, tiny, batch_of):
    """A trial whose generator always says one word, which is often the original; and the text that results."""

    def build(kind, **settings):
        batch = batch_of([20, 13, 17, 9], 20)
        batch["tokens"][:, 1:8:2] = FAVOURITE
        run = trial(kind(mask_rate=0.5, **settings), tiny(), batch)
        run.parameters["generator_head"]["bias"][FAVOURITE] = 60
        run.chosen = np.zeros_like(batch["mask"])
        np.put_along_axis(run.chosen, run.batch["positions"], run.batch["used"], 1)
        run.text = np.where(run.chosen, FAVOURITE, batch["tokens"])
        run.replaced = run.chosen & (batch["tokens"] != FAVOURITE)
        assert 0 < run.replaced.sum() < run.chosen.sum()
        return run

    return build


def verdicts(model, parameters, text, batch):
    """The logits that an ordinary encoder and discriminator head give."""

    @jax.jit
    def run(parameters):
        hidden = Encoder(model).apply({"params": parameters["backbone"]}, text, batch["mask"], batch["segments"])
        return DiscriminatorHead(model).apply({"params": parameters["discriminator_head"]}, hidden)

    return np.asarray(run(parameters))


def moved(gradients):
    return any(np.any(leaf) for leaf in jax.tree.leaves(gradients))


def test_a_sample_equal_to_the_original_is_labelled_original(rigged, tiny):
    run = rigged(ReplacedTokenDetection)
    losses, metrics, _ = run.output()
    logits, mask = verdicts(tiny(), run.parameters, run.text, run.raw), run.raw["mask"]
    np.testing.assert_allclose(losses["rtd"], -np.log(expit(np.where(run.replaced, logits, -logits))), atol=1e-5)
    np.testing.assert_array_equal(run.weights["rtd"], mask)
    flagged = (logits > 0) & mask
    found = (flagged & run.replaced).sum()
    assert metrics == {
        "generator_accuracy": ((run.chosen & ~run.replaced).sum(), run.chosen.sum()),
        "replaced": (run.replaced.sum(), mask.sum()),
        "discriminator_precision": (found, flagged.sum()),
        "discriminator_recall": (found, run.replaced.sum()),
    }


@pytest.mark.parametrize("sharing", ["embeddings", "none", "disentangled"])
def test_each_loss_trains_only_what_sharing_says(trial, tiny, sharing):
    run = trial(ReplacedTokenDetection(sharing=sharing), tiny())

    def trained_by(term):
        gradients = run.gradients(term)[1]
        return {name for name, part in {**gradients.pop("backbone"), **gradients}.items() if moved(part)}

    generator_table = "generator_embeddings" if sharing == "none" else "embeddings"
    backbone_table = "correction" if sharing == "disentangled" else "embeddings"
    assert trained_by("mlm") == {generator_table, "generator", "generator_head"}
    assert trained_by("rtd") == {backbone_table, "encoder", "discriminator_head"}  # so nothing flows through sampling


def test_the_generators_output_matrix_is_the_backbones_word_table(trial, tiny):
    gradients = trial(ReplacedTokenDetection(), tiny()).gradients("mlm")[1]
    assert gradients["backbone"]["embeddings"]["words"].any(axis=1).all()  # also the rows of words not in the batch


def test_sharing_all_has_one_tower(trial, tiny):
    run = trial(ReplacedTokenDetection(sharing="all", generator_width=1), tiny())
    assert set(run.parameters) == {"backbone", "generator_head", "discriminator_head"}
    with pytest.raises(UserError, match="generator_width=1"):
        ReplacedTokenDetection(sharing="all")


def test_the_finished_disentangled_backbone_is_the_one_that_was_trained(rigged, tiny):
    run = rigged(ReplacedTokenDetection, sharing="disentangled")
    finished = run.network.objective.finished_parameters(run.parameters)
    expected = run.output()[2]["discriminator_head"]
    np.testing.assert_allclose(verdicts(tiny(), finished, run.text, run.raw), expected, atol=1e-5)
    assert "correction" not in finished
    assert finished["generator_embeddings"] is run.parameters["backbone"]["embeddings"]


def test_the_correction_starts_at_zero(trial, tiny):
    run = trial(ReplacedTokenDetection(sharing="disentangled"), tiny())
    start = jax.jit(lambda: run.network.init(jax.random.key(0), run.batch, None)["params"]["correction"])()
    assert set(start) == {"words", "positions", "segments", "norm"}
    assert not moved(start)


@pytest.mark.parametrize(
    ("size", "share", "width", "heads"), [("small", 1 / 4, 64, 1), ("base", 1 / 3, 256, 4), ("large", 1 / 4, 256, 4)]
)
def test_generators_have_the_papers_shapes(size, share, width, heads):
    model = preset(f"electra-{size}")
    expected = replace(model, width=width, feed_forward_width=4 * width, heads=heads, embedding_width=model.table_width)
    assert ReplacedTokenDetection(generator_width=share).generator(model) == expected


def test_electra_15_judges_only_the_chosen_positions(rigged):
    run = rigged(Electra15)
    _, metrics, returned = run.output()
    np.testing.assert_array_equal(run.weights["rtd"], run.chosen)
    assert metrics["discriminator_precision"][1] == (run.chosen & (returned["discriminator_head"] > 0)).sum()


def test_replace_mlm_is_mlm_on_the_generators_text(rigged, trial, tiny):
    run, plain = rigged(ReplaceMLM), trial(MaskedLM(), tiny())
    plain.batch = {**run.batch, "masked": run.text}
    plain.parameters = {name: run.parameters[name] for name in plain.parameters}
    np.testing.assert_allclose(run.output()[0]["lm"], plain.output()[0]["mlm"], atol=1e-5)
    np.testing.assert_array_equal(run.weights["lm"], run.batch["used"])


def test_all_tokens_mlm_mixes_a_copy_with_a_softmax(rigged):
    run = rigged(AllTokensMLM)
    losses, _, returned = run.output()
    copy = expit(-returned["discriminator_head"])[..., None]
    mixture = copy * np.eye(41)[run.text] + (1 - copy) * softmax(returned["vocabulary_head"], axis=-1)
    expected = -np.log(np.take_along_axis(mixture, run.raw["tokens"][..., None], -1)[..., 0])
    np.testing.assert_allclose(losses["lm"], expected, atol=1e-4)
    np.testing.assert_array_equal(run.weights["lm"], run.raw["mask"])
