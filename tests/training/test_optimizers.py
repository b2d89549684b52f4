import jax
import numpy as np
import pytest

from isoflop.settings import flatten
from isoflop.training.flops import placeholder_tokens
from isoflop.training.optimizers import OptimizerConfig, Schedule, build_optimizer
from isoflop.training.recipes import pretrain_config
from isoflop.training.step import Learner


@pytest.fixture(scope="module")
def parameters():
    """Random values in the shapes of a 3-layer ELECTRA, which has tables, biases, norms, projections and heads."""
    shape = {"layers": 3, "width": 16, "heads": 2, "feed_forward_width": 32, "embedding_width": 8}
    overrides = {f"model.{name}": value for name, value in shape.items()} | {"model.vocabulary_size": 120}
    config = pretrain_config("electra-small", "rtd", overrides)
    learner = Learner(config.model, config.objective, config.optimizer, placeholder_tokens(config.model))
    shapes = jax.eval_shape(learner.initial_parameters, 0, config.objective.examples(8).placeholder(1))
    generator = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: generator.normal(size=leaf.shape).astype(np.float32), shapes)


def first_update(parameters, gradients, **settings):
    optimizer = build_optimizer(OptimizerConfig(**{"clip": None, "weight_decay": 0.0, "epsilon": 1e-12, **settings}))
    update = jax.jit(lambda weights, gradients: optimizer.update(gradients, optimizer.init(weights), weights)[0])
    return flatten(jax.device_get(update(parameters, gradients)))


def test_muon_updates_exactly_the_hidden_matrices(parameters):
    updates = first_update(parameters, parameters, kind="muon", muon_ratio=1.0)
    # Adam's first update is the gradient's sign.
    by_muon = {name for name, update in updates.items() if not np.allclose(abs(update), 1, atol=1e-3)}
    matrices = [f"attention.{name}" for name in ("query", "key", "value", "output")]
    matrices += ["feed_forward.up", "feed_forward.down"]
    assert by_muon == {
        f"{tower}.blocks.{name}.kernel" for tower in ("backbone.encoder", "generator") for name in matrices
    }

    name = "backbone.encoder.blocks.feed_forward.down.kernel"
    for update, gradient in zip(updates[name], flatten(parameters)[name], strict=True):
        left, _, right = np.linalg.svd(gradient, full_matrices=False)
        assert np.linalg.norm(update - left @ right, 2) < 0.35  # five iterations leave singular values near 1


def test_norms_and_biases_are_not_decayed(parameters):
    updates = first_update(parameters, jax.tree.map(np.zeros_like, parameters), weight_decay=0.5)
    for name, weights in flatten(parameters).items():
        np.testing.assert_allclose(updates[name], 0 if "norm" in name or name.endswith("bias") else weights / 2)


def test_adam_without_bias_correction_is_berts(parameters):
    updates = first_update(parameters, parameters, bias_correction=False)
    np.testing.assert_allclose(abs(updates["backbone.embeddings.words"]), 0.1 / 0.001**0.5, rtol=1e-4)


def test_layer_decay_is_electras(parameters):
    updates = first_update(parameters, parameters, layer_decay=0.5)
    sizes = abs(updates["backbone.encoder.blocks.attention.key.kernel"]).mean((1, 2))
    np.testing.assert_allclose(sizes, [0.5**4, 0.5**3, 0.5**2], rtol=1e-4)
    np.testing.assert_allclose(abs(updates["backbone.embeddings.words"]), 0.5**5, rtol=1e-4)
    np.testing.assert_allclose(abs(updates["discriminator_head.dense.kernel"]), 1, rtol=1e-4)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule("linear", warmup=0.2), {0: 0.05, 19: 1, 60: 0.5, 99: 1 / 80}),
        (Schedule("cosine", warmup=0.2), {9: 0.5, 20: 1, 40: 0.5 + 0.5**1.5, 60: 0.5}),
        (Schedule("wsd", warmup_steps=10, cooldown=0.2), {4: 0.5, 10: 1, 80: 1, 90: 0.5}),
        (Schedule("linear", warmup=0.0), {0: 1, 50: 0.5}),
    ],
)
def test_schedules(schedule, expected):
    assert {step: schedule.factor(step, 100) for step in expected} == pytest.approx(expected)


def test_warmup_stable_decay_runs_share_their_start():
    schedule = Schedule("wsd")
    assert all(schedule.factor(step, 1000) == schedule.factor(step, 4000) for step in range(800))
