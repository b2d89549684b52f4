"""What every shipped objective owes the trainer."""

from dataclasses import replace

import jax
import pytest

from isoflop.errors import UserError
from isoflop.models.noise import Noise
from isoflop.objectives.base import Network
from isoflop.objectives.catalog import OBJECTIVES

MODELS = {"encoder": "bert-base", "decoder": "llama-tiny", "encoder_decoder": "t5-tiny"}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_terms_match_their_weights_and_everything_splits_by_row(name, tiny, special):
    model = tiny(MODELS[OBJECTIVES[name].architectures[0]])
    objective = OBJECTIVES[name](**{"teacher_model": model} if name == "distillation" else {})
    objective.check(model, special)

    def run(batch, rows):
        noise = Noise.of(0, 0, rows)
        batch, weights = objective.prepare(batch, special, noise)
        output, variables = Network(objective, model).init_with_output(jax.random.key(0), batch, noise)
        return batch, weights, output.losses, output.metrics, variables["params"]

    placeholder = objective.examples(16).placeholder(5)
    batch, weights, losses, metrics, parameters = jax.eval_shape(run, placeholder, placeholder["tokens"][:, 0])
    assert batch["tokens"].shape == (5, 16)
    assert {part.shape[0] for part in jax.tree.leaves((batch, weights))} == {5}
    assert {term: loss.shape for term, loss in losses.items()} == {term: part.shape for term, part in weights.items()}
    assert {part.shape for part in jax.tree.leaves(metrics)} == {()}
    assert "backbone" in parameters


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_an_unsuitable_architecture_is_refused_by_name(kind, tiny, special):
    for architecture in MODELS.keys() - kind.architectures:
        with pytest.raises(UserError, match=f"{kind.__name__} trains .* not the {architecture} architecture"):
            kind().check(tiny(MODELS[architecture]), special)


def test_masking_needs_a_mask_token(tiny, special):
    with pytest.raises(UserError, match="mask token"):
        OBJECTIVES["rtd"]().check(tiny(), replace(special, mask=None))
