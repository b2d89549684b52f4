import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import softmax

from isoflop.errors import UserError
from isoflop.objectives.distillation import Distillation
from isoflop.objectives.mlm import MaskedLM
from isoflop.pretrained import Model
from isoflop.settings import from_record, override, to_record
from isoflop.training.flops import step_price
from isoflop.training.optimizers import OptimizerConfig


@pytest.fixture
def distil(trial):
    """A trial at its starting parameters, and its teacher."""

    def build(student, teacher_model, dropout=False, **settings):
        teacher = Model(teacher_model, trial(MaskedLM(), teacher_model).parameters, tokenizer=None)
        load = {"runs/teacher": teacher}.__getitem__
        objective = override(Distillation(**settings), {"teacher": "runs/teacher"}).resolved(load)
        run = trial(objective, student, dropout=dropout)
        started = objective.starting_parameters(run.parameters, student, load)
        assert jax.tree.map(np.shape, started) == jax.tree.map(np.shape, run.parameters)
        run.parameters = started
        return run, teacher

    return build


def test_terms_match_their_formulas_with_a_teacher_free_of_dropout(distil, trial, tiny):
    run, teacher = distil(tiny(segments=0), tiny(layers=2), dropout=True, temperature=3.0)
    losses, _, returned = run.output()
    alone = trial(MaskedLM(), teacher.config)
    teacher_hidden, teacher_logits = returned["teacher"]
    np.testing.assert_allclose(teacher_logits, alone.output()[2]["vocabulary_head"], atol=1e-5)

    taught, learnt = softmax(teacher_logits / 3, -1), softmax(returned["vocabulary_head"] / 3, -1)
    np.testing.assert_allclose(losses["soft"], 9 * (taught * np.log(taught / learnt)).sum(-1), atol=1e-4)
    own, theirs = (part / np.linalg.norm(part, axis=-1)[..., None] for part in (returned["backbone"], teacher_hidden))
    np.testing.assert_allclose(losses["cosine"], 1 - (own * theirs).sum(-1), atol=1e-5)
    np.testing.assert_array_equal(run.weights["soft"], run.weights["mlm"])
    np.testing.assert_array_equal(run.weights["cosine"], run.raw["mask"])


def test_the_teacher_is_frozen_and_then_dropped(distil, tiny, special):
    run, _ = distil(tiny(width=8), tiny(), cosine_weight=0, start_from_teacher=False)
    objective, gradients = run.network.objective, run.gradients("soft")[1]
    objective.check(tiny(width=8), special)
    assert objective.frozen == ("teacher",)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients["teacher"]))
    assert gradients["backbone"]["embeddings"]["words"].any()
    assert set(objective.finished_parameters(run.parameters)) == {"backbone", "vocabulary_head"}


@pytest.mark.parametrize(
    ("name", "rows", "norm_rows"),
    [
        ("bert-base", [0, 2, 4, 7, 9, 11], [0, 2, 4, 7, 9, 11]),
        ("modern-tiny", [0, 2, 4, 7, 9, 11], [1, 3, 6, 8, 10]),  # its first layer has no attention norm
        ("albert-base", [0], [0]),
    ],
)
def test_the_student_starts_from_evenly_spaced_layers(distil, tiny, name, rows, norm_rows):
    run, teacher = distil(tiny(name, layers=6), tiny(name, layers=12))
    expected = jax.tree.map(np.array, teacher.parameters)
    blocks = expected["backbone"]["encoder"]["blocks"]
    for part in blocks:
        kept = norm_rows if part == "attention_norm" else rows
        blocks[part] = jax.tree.map(lambda stacked, kept=kept: stacked[kept], blocks[part])
    jax.tree.map(np.testing.assert_array_equal, run.parameters, {**expected, "teacher": teacher.parameters})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocabulary_size": 50}, "teacher's tokenizer"),
        ({"width": 8}, "cosine_weight=0"),
        ({"gated": True}, "gated=True .* objective.start_from_teacher=false"),
        ({"layers": 2}, "layers=2"),
        ({"max_length": 64}, "max_length=64"),
    ],
)
def test_a_student_that_does_not_fit_its_teacher_is_refused(tiny, special, changes, message):
    with pytest.raises(UserError, match=message):
        Distillation(teacher_model=tiny()).check(replace(tiny(), **changes), special)


def test_a_missing_or_headless_teacher_is_refused(tiny):
    load = {"discriminator": Model(tiny(), {"backbone": {}}, tokenizer=None)}.__getitem__
    with pytest.raises(UserError, match=r"objective\.teacher"):
        Distillation().resolved(load)
    with pytest.raises(UserError, match="discriminator is not a masked language model"):
        Distillation(teacher="discriminator").resolved(load)


def test_a_resolved_objective_survives_storage(tiny):
    objective = Distillation(teacher="org/name", teacher_model=tiny())
    assert from_record(Distillation, json.loads(json.dumps(to_record(objective)))) == objective


def test_the_teacher_costs_one_forward_pass(tiny):
    def flops(objective):
        return step_price(tiny(vocabulary_size=200), objective, OptimizerConfig(), batch=2, length=20).flops

    blocks = 3 * 20 * (8 * 16**2 + 4 * 16 * 24 + 4 * 16 * 20)
    head = 3 * 2 * 16 * (16 + 200)  # at 3 of the 20 positions
    teacher = tiny(vocabulary_size=200, layers=3)
    assert flops(Distillation(teacher_model=teacher)) - flops(MaskedLM()) == 2 * (blocks + head)
