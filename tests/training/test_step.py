"""The result of a step does not depend on how it is laid out."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest

from isoflop.data.examples import Packed
from isoflop.errors import UserError
from isoflop.models.config import ModelConfig
from isoflop.objectives.mlm import MaskedLM
from isoflop.objectives.rtd import ReplacedTokenDetection
from isoflop.training.devices import Execution
from isoflop.training.flops import placeholder_tokens
from isoflop.training.loop import averages
from isoflop.training.optimizers import OptimizerConfig
from isoflop.training.step import Clock
from isoflop.training.trainer import Trainer

MODEL = ModelConfig(vocabulary_size=150, max_length=32, layers=1, width=16, feed_forward_width=24, heads=2)
RTD = ReplacedTokenDetection(generator_width=0.5, mask_rate=0.3)
ROWS, LENGTH = 16, 16
# With a large epsilon and no clipping, Adam's update follows the gradient's size, so a wrong scale would show.
OPTIMIZER = OptimizerConfig(epsilon=10.0, clip=None)


def uneven_batch(step, length):
    generator = np.random.default_rng(step)
    batch = Packed(length).placeholder(ROWS)
    batch["tokens"][:, :LENGTH] = generator.integers(104, 150, (ROWS, LENGTH))
    batch["mask"] = batch["content"] = np.arange(length) < generator.integers(1, LENGTH + 1, (ROWS, 1))
    return batch


@cache
def trained(objective, length=LENGTH, **execution):
    """The change in the weights over three steps, and the metrics."""
    assert MODEL.dropout > 0 and MODEL.attention_dropout > 0
    trainer = Trainer(MODEL, objective, OPTIMIZER, placeholder_tokens(MODEL), ROWS, length, Execution(**execution))
    state = trainer.initial_state(0)
    before, metrics = jax.tree.map(np.array, state.parameters), []
    for step in range(3):
        state, ratios = trainer.step(state, uneven_batch(step, length), Clock(7, step, 0.1))
        metrics.append(ratios)
    change = jax.tree.map(lambda new, old: np.ravel(new - old), jax.device_get(state.parameters), before)
    return np.concatenate(jax.tree.leaves(change)), averages(metrics)


@pytest.mark.parametrize("objective", [MaskedLM(), RTD], ids=["mlm", "rtd"])
@pytest.mark.parametrize(
    "layout",
    [
        {"devices": 8},
        {"devices": 1, "micro_batch": 4},
        {"devices": 1, "length": 24},
        {"devices": 4, "fsdp": 2, "micro_batch": 2, "remat": True},
    ],
    ids=["8 devices", "accumulation", "more padding", "mesh"],
)
def test_layout_changes_only_rounding(objective, layout):
    expected, expected_metrics = trained(objective, devices=1)
    change, metrics = trained(objective, **layout)
    assert abs(expected).max() > 1e-3
    np.testing.assert_allclose(change, expected, atol=1e-4 * abs(expected).max())
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)


def test_bf16_tracks_float32_with_float32_weights():
    expected, expected_metrics = trained(MaskedLM(), devices=1)
    change, metrics = trained(MaskedLM(), devices=1, precision="bf16")
    assert change.dtype == np.float32
    assert np.linalg.norm(change - expected) < 0.03 * np.linalg.norm(expected)
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], rel=1e-3)


def test_the_logged_loss_is_the_papers_sum():
    trainer = Trainer(MODEL, RTD, OPTIMIZER, placeholder_tokens(MODEL), ROWS, LENGTH, Execution(devices=8))
    batch = uneven_batch(0, LENGTH)
    metrics = averages([trainer.step(trainer.initial_state(0), batch, Clock(0, 0, 0.0))[1]])
    assert metrics["loss"] == pytest.approx(metrics["mlm_loss"] + 50 * metrics["rtd_loss"])
    assert metrics["mlm_loss"] == pytest.approx(np.log(150), rel=0.02)
    assert metrics["rtd_loss"] == pytest.approx(np.log(2), rel=0.02)


@pytest.mark.parametrize(
    ("execution", "message"),
    [(Execution(), "12 does not divide over 8 devices"), (Execution(devices=2, micro_batch=4), "the 6 rows")],
)
def test_a_batch_that_does_not_divide_is_refused(execution, message):
    with pytest.raises(UserError, match=message):
        Trainer(MODEL, RTD, OPTIMIZER, placeholder_tokens(MODEL), 12, LENGTH, execution)


def test_attention_on_a_gpu_asks_for_cudnn():
    def program(model):
        trainer = Trainer(model, MaskedLM(), OPTIMIZER, placeholder_tokens(model), 2, 64, Execution(devices=1))
        kernels = replace(trainer.kernels, backend="gpu", dtype="bfloat16", unroll=False)
        learner = replace(trainer.learner, model=replace(model, kernels=kernels), axis=None)
        return jax.eval_shape(learner.initial_parameters, 0, Packed(64).placeholder(2))

    asked = []

    def spy(queries, keys, values, **settings):
        asked.append((settings["implementation"], queries.dtype.name))
        return queries

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.nn, "dot_product_attention", spy)
        program(replace(MODEL, max_length=64, attention_dropout=0.0))
    assert set(asked) == {("cudnn", "bfloat16")}
