from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.noise import Noise
from isoflop.models.presets import preset
from isoflop.objectives.base import Network

# Sentinels count down, as in T5's tokenizer.
SPECIAL = SpecialTokens(41, pad=0, start=2, end=3, mask=4, sentinels=(40, 39, 38), all=(0, 1, 2, 3, 4, 38, 39, 40))
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def make_batch(lengths, length, seed=0):
    """[CLS] text [SEP] padding, with words of 1.7 tokens on average."""
    generator = np.random.default_rng(seed)
    lengths, index = np.array(lengths)[:, None], np.arange(length)
    shape = (len(lengths), length)
    mask, content = index < lengths, (index > 0) & (index < lengths - 1)
    frame = np.where(index == 0, SPECIAL.start, np.where(mask, SPECIAL.end, SPECIAL.pad))
    return {
        "tokens": np.where(content, generator.integers(5, 38, shape), frame).astype(np.int32),
        "mask": mask,
        "segments": (mask & (index >= lengths // 2)).astype(np.int32),
        "content": content,
        "word_starts": content & (generator.random(shape) < 0.6),
        "pair_labels": (np.arange(len(lengths)) % 2).astype(np.int32),
    }


def prepare_batch(objective, batch, step=0, special=SPECIAL):
    def run(batch):
        return objective.prepare(batch, special, Noise.of(0, step, jnp.arange(len(batch["tokens"]))))

    return jax.device_get(quick_jit(run)(batch))


class Trial:
    """An objective on one batch. All weights are random and large, so that a mistake in any of them shows."""

    def __init__(self, objective, model, batch=None, dropout=False):
        self.raw = make_batch([20, 13, 17, 9], 20) if batch is None else batch
        self.batch, self.weights = prepare_batch(objective, self.raw)
        self.network = Network(objective, model)
        self.noise = Noise.of(1, 0, np.arange(len(self.raw["tokens"]))) if dropout else None
        shapes = jax.eval_shape(self.network.init, jax.random.key(0), self.batch, None)["params"]
        generator = np.random.default_rng(0)

        def fill(path, leaf):
            return generator.normal(path[-1].key == "scale", 0.3, leaf.shape).astype(np.float32)

        self.parameters = jax.tree.map_with_path(fill, shapes)

    def output(self):
        """Losses, metrics, and what each top-level module returned."""

        def run(parameters, batch):
            output, state = self.network.apply({"params": parameters}, batch, self.noise, capture_intermediates=True)
            modules = {name: calls for name, calls in state["intermediates"].items() if isinstance(calls, dict)}
            returned = {name: calls["__call__"][-1] for name, calls in modules.items() if "__call__" in calls}
            return output.losses, output.metrics, returned

        return jax.device_get(quick_jit(run)(self.parameters, self.batch))

    def gradients(self, *terms):
        """The sum of the means of some terms, or of all, and its gradient."""

        def loss(parameters, batch):
            losses = self.network.apply({"params": parameters}, batch, self.noise).losses
            return sum(jnp.average(losses[term], weights=self.weights[term]) for term in terms or self.weights)

        return jax.device_get(quick_jit(jax.value_and_grad(loss))(self.parameters, self.batch))


@pytest.fixture(scope="session")
def special():
    return SPECIAL


@pytest.fixture(scope="session")
def batch_of():
    return make_batch


@pytest.fixture(scope="session")
def prepare():
    return prepare_batch


@pytest.fixture(scope="session")
def trial():
    return Trial


@pytest.fixture(scope="session")
def tiny():
    def shrink(name="bert-base", **changes):
        shape = {"vocabulary_size": 41, "max_length": 32, "layers": 1, "width": 16, "feed_forward_width": 24}
        return replace(preset(name), **shape | {"heads": 2, "head_width": None} | changes)

    return shrink


@pytest.fixture(scope="session")
def surprise():
    """Cross-entropy in NumPy."""

    def compute(logits, targets):
        chosen = np.take_along_axis(logits, targets[..., None], -1)[..., 0]
        return np.log(np.exp(logits.astype(np.float64)).sum(-1)) - chosen

    return compute
