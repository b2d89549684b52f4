"""The one training step, and its evaluating twin. Pure functions, the same on one device and on many."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.config import ModelConfig
from isoflop.models.noise import Noise
from isoflop.models.stack import Parameters, unstack_matrices
from isoflop.objectives.base import Batch, Network, Objective, Output, Ratio, Weights
from isoflop.settings import require
from isoflop.training.optimizers import OptimizerConfig, build_optimizer

Ratios = dict[str, Ratio]


class State(NamedTuple):
    parameters: Parameters
    optimizer: Any


class Clock(NamedTuple):
    """What changes from step to step or from run to run without a new compilation."""

    seed: Any
    step: Any
    learning_rate: Any


@dataclass(frozen=True)
class Learner:
    """Everything that decides the step's program."""

    model: ModelConfig
    objective: Objective
    optimizer: OptimizerConfig
    special: SpecialTokens
    micro_batch: int | None = None  # rows in one pass; None is all of them
    axis: str | None = None  # the mapped axis of devices

    def initial_parameters(self, seed: jax.Array | int, batch: Batch) -> Parameters:
        batch, _, noise = self._prepare(batch, Clock(seed, 0, 0.0), on_devices=False)
        return Network(self.objective, self.model).init(jax.random.key(seed), batch, noise)["params"]

    def initial_state(self, parameters: Parameters) -> State:
        return State(parameters, build_optimizer(self.optimizer).init(self._trained(parameters)))

    def train(self, state: State, batch: Batch, clock: Clock) -> tuple[State, Ratios]:
        """One update from this device's rows of the batch."""
        gradients, ratios = self.gradients(state.parameters, batch, clock)
        trained = self._trained(state.parameters)
        updates, optimizer = build_optimizer(self.optimizer).update(gradients, state.optimizer, trained)
        trained = jax.tree.map(lambda weights, update: weights - clock.learning_rate * update, trained, updates)
        return State({**state.parameters, **trained}, optimizer), ratios

    def gradients(self, parameters: Parameters, batch: Batch, clock: Clock) -> tuple[Parameters, Ratios]:
        """The gradient of the whole batch's loss, and the metrics."""
        batch, weights, noise = self._prepare(batch, clock)
        totals = self._total(weights)

        def loss(trained: Parameters, part: tuple[Batch, Weights, Noise]) -> tuple[jax.Array, Ratios]:
            batch, weights, noise = part
            return _weigh(self._forward({**parameters, **trained}, batch, noise), weights, totals)

        trained, gradient = self._trained(parameters), jax.grad(loss, has_aux=True)
        rows = len(noise.states)
        if self.micro_batch is None or self.micro_batch >= rows:
            gradients, ratios = gradient(trained, (batch, weights, noise))
        else:
            # Layers are taken apart once a step, and not once a pass.
            trained, restack = jax.vjp(unstack_matrices if self.model.kernels.unroll else dict, trained)

            def accumulate(total: Parameters, part: Any) -> tuple[Parameters, Ratios]:
                gradients, ratios = gradient(trained, part)
                return optax.tree.add(total, gradients), ratios

            # A pass takes every so-manyth row, so that on a mesh each device has a share of it.
            parts = jax.tree.map(
                lambda array: array.reshape(self.micro_batch, -1, *array.shape[1:]).swapaxes(0, 1),
                (batch, weights, noise),
            )
            gradients, ratios = jax.lax.scan(accumulate, optax.tree.zeros_like(trained), parts)
            (gradients,), ratios = restack(gradients), jax.tree.map(jnp.sum, ratios)
        gradients, ratios = self._sum_devices((gradients, ratios))
        return gradients, {**ratios, "loss": (ratios["loss"][0], jnp.ones(()))}

    def evaluate(self, parameters: Parameters, batch: Batch, clock: Clock) -> tuple[Ratios, jax.Array | None]:
        """Metrics of the whole batch without dropout, and predictions for this device's rows."""
        batch, weights, _ = self._prepare(batch, clock)
        output = self._forward(parameters, batch, None)
        ratios = self._sum_devices(_weigh(output, weights, self._total(weights))[1])
        return {**ratios, "loss": (ratios["loss"][0], jnp.ones(()))}, output.predictions

    def _prepare(self, batch: Batch, clock: Clock, on_devices: bool = True) -> tuple[Batch, Weights, Noise]:
        count = len(batch["tokens"])
        first = count * jax.lax.axis_index(self.axis) if self.axis and on_devices else 0
        noise = Noise.of(clock.seed, clock.step, first + jnp.arange(count))
        prepared = self.objective.prepare(batch, self.special, noise.fold("prepare"))
        require(
            isinstance(prepared, tuple | list) and len(prepared) == 2 and isinstance(prepared[1], Mapping),
            "An objective's prepare must return the batch and a dict with the weights of each loss term.",
        )
        batch, weights = prepared
        return batch, {name: value.astype(jnp.float32) for name, value in weights.items()}, noise.fold("dropout")

    def _forward(self, parameters: Parameters, batch: Batch, noise: Noise | None) -> Output:
        return Network(self.objective, self.model).apply({"params": parameters}, batch, noise)  # type: ignore[return-value]

    def _trained(self, parameters: Parameters) -> Parameters:
        return {name: part for name, part in parameters.items() if name not in self.objective.frozen}

    def _total(self, weights: Weights) -> dict[str, jax.Array]:
        return self._sum_devices(jax.tree.map(jnp.sum, weights))

    def _sum_devices(self, tree: Any) -> Any:
        return jax.lax.psum(tree, self.axis) if self.axis else tree


def _weigh(output: Output, weights: Weights, totals: dict[str, jax.Array]) -> tuple[jax.Array, Ratios]:
    """These rows' share of the whole batch's loss, and their metrics."""
    _check(output, weights)
    loss, ratios = jnp.zeros(()), dict(output.metrics)
    for name, weight in weights.items():
        weighted = jnp.sum(output.losses[name] * weight)
        loss += output.scales.get(name, 1.0) * weighted / jnp.where(totals[name] > 0, totals[name], 1)
        ratios[f"{name}_loss"] = (weighted, weight.sum())
    return loss, {**ratios, "loss": (loss, jnp.ones(()))}


def _check(output: Output, weights: Weights) -> None:
    """Refuses, while tracing, the slips in an objective that would otherwise train on another loss than was meant."""
    require(isinstance(output, Output), f"An objective's forward must return an Output, not {type(output).__name__}.")
    require(
        output.losses.keys() == weights.keys() >= output.scales.keys(),
        f"The objective's prepare weighs the terms {sorted(weights)}, but its forward gives losses for "
        f"{sorted(output.losses)} and scales for {sorted(output.scales)}. Use the same names in both.",
    )
    for name, weight in weights.items():
        require(
            jnp.shape(output.losses[name]) == weight.shape,
            f"The loss '{name}' has the shape {jnp.shape(output.losses[name])}, but its weights have {weight.shape}. "
            "Return a loss for each weight; the trainer takes the mean.",
        )
    for name, ratio in output.metrics.items():
        require(
            isinstance(ratio, tuple | list) and len(ratio) == 2,
            f"The metric '{name}' must be a pair of a sum and a count, as share(hits, among) returns.",
        )
