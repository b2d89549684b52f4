"""What an objective is. Pre-training, fine-tuning and a user's own loss all implement this one interface."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from isoflop.data.examples import Packed
from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.config import Architecture, ModelConfig
from isoflop.models.noise import Noise
from isoflop.models.stack import Parameters
from isoflop.pretrained import Model
from isoflop.settings import require

Batch = dict[str, Any]  # arrays whose first axis is the batch
Weights = dict[str, jax.Array]  # for each loss term, the weight of each of its elements
Load = Callable[[str], Model]  # reads a Hub name or a run folder
Ratio = tuple[jax.Array, jax.Array]  # a numerator and a denominator, each summed over the whole batch


@dataclass(frozen=True)
class Output:
    """The loss is the sum over terms of scale x the mean of the term's elements, weighted as `prepare` said."""

    losses: dict[str, jax.Array]  # shaped like the term's weights
    scales: dict[str, float] = field(default_factory=dict)  # 1 unless given
    metrics: dict[str, Ratio] = field(default_factory=dict)
    predictions: jax.Array | None = None

    def __or__(self, other: "Output") -> "Output":
        """The terms and metrics of both."""
        return Output(self.losses | other.losses, self.scales | other.scales, self.metrics | other.metrics)


@dataclass(frozen=True)
class Objective:
    """Subclass this as a frozen dataclass whose fields are its settings, and write `prepare` and `forward`."""

    architectures: ClassVar[tuple[Architecture, ...]] = ("encoder",)
    frozen: ClassVar[tuple[str, ...]] = ()  # top-level parameter keys that are not trained

    def examples(self, length: int) -> Any:
        """The kind of example to draw from the corpus (see `isoflop.data.examples`)."""
        return Packed(length)

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        """Corrupts a batch, with no parameters, and gives the weights of each loss term.

        The weights are known before any gradient, so the trainer can normalise over the whole batch however that is
        split into devices and micro-batches.
        """
        raise NotImplementedError

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        """Runs Flax modules, created inline, on a prepared batch. The one named "backbone" transfers to tasks.

        `noise` is for dropout, and is None in evaluation.
        """
        raise NotImplementedError

    def check(self, model: ModelConfig, special: SpecialTokens) -> None:
        """Refuses a model or a tokenizer that this objective cannot train."""
        suited = " or ".join(self.architectures)
        require(
            model.architecture in self.architectures,
            f"{type(self).__name__} trains the {suited} architecture, not the {model.architecture} architecture. "
            "Choose another objective or model.",
        )

    def resolved(self, load: Load) -> "Objective":
        """This objective with what it must read from other models filled in. Called before it is checked or priced."""
        return self

    def starting_parameters(self, parameters: Parameters, model: ModelConfig, load: Load) -> Parameters:
        """The parameters that training starts from, given random ones. Called outside `jit`."""
        return parameters

    def finished_parameters(self, parameters: Parameters) -> Parameters:
        """What a finished run hands out. Its "backbone" must be the complete weights of an ordinary backbone."""
        return parameters


class Network(nn.Module):
    """An objective's modules as one Flax module."""

    objective: Objective
    model: ModelConfig

    @nn.compact
    def __call__(self, batch: Batch, noise: Noise | None) -> Output:
        return self.objective.forward(self.model, batch, noise)


def share(hits: jax.Array, among: jax.Array) -> Ratio:
    """The metric: how many of the elements where `among` is true are hits."""
    return jnp.sum(hits & among, dtype=jnp.float32), jnp.sum(among, dtype=jnp.float32)


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """[..., classes] and int [...] -> [...]"""
    # A comparison picks the target, since the gradient of a gather is a scatter into a fresh array of zeros.
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=is_target)


def is_best(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """bool [...]: whether the target has the highest logit. Several times cheaper than an argmax."""
    logits = jax.lax.stop_gradient(logits)
    return jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0] >= logits.max(-1)


def classified(term: str, logits: jax.Array, targets: jax.Array, among: jax.Array) -> Output:
    """The cross-entropy of `logits` [..., classes] as the loss `term`, and its accuracy where `among` is true."""
    return Output(
        losses={term: cross_entropy(logits, targets)},
        metrics={f"{term}_accuracy": share(is_best(logits, targets), among)},
    )
