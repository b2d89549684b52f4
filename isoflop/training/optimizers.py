"""Optimisers and schedules. The learning rate is an argument of the step, so one program serves every rate."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from isoflop.models.stack import Parameters
from isoflop.settings import require, require_positive, require_share

Path = tuple[str, ...]


@dataclass(frozen=True)
class Schedule:
    """The learning rate rises linearly to its peak, and is fully decayed when the run ends."""

    kind: Literal["linear", "cosine", "wsd"] = "linear"
    warmup: float = 0.01  # a share of the run, for linear and cosine
    warmup_steps: int = 100  # for warmup-stable-decay, whose start must not depend on the budget
    cooldown: float = 0.2  # the share of the run over which warmup-stable-decay decays

    def __post_init__(self) -> None:
        require_share(self, "warmup", "cooldown")
        require(self.warmup_steps >= 0, f"warmup_steps must not be negative, as {self.warmup_steps} is.")

    def factor(self, step: int, steps: int) -> float:
        """The share of the peak rate used by update number `step`, counted from 0, out of `steps`."""
        warmup = self.warmup_steps if self.kind == "wsd" else round(self.warmup * steps)
        decay = self.cooldown * steps if self.kind == "wsd" else steps - warmup
        left = min(1, (steps - step) / max(decay, 1))
        return min((step + 1) / max(warmup, 1), (1 - math.cos(math.pi * left)) / 2 if self.kind == "cosine" else left)

    def trunk(self, steps: int) -> int:
        """How many of a run's first steps every longer run takes at the same rates."""
        return math.floor(steps - max(self.cooldown * steps, 1)) if self.kind == "wsd" else 0


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adamw", "muon"] = "adamw"  # "muon" takes the blocks' matrices, and leaves the rest to AdamW
    learning_rate: float = 5e-4  # AdamW's peak
    muon_ratio: float = 2.5  # Muon's rate over AdamW's
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6
    bias_correction: bool = True
    weight_decay: float = 0.01  # on everything but norms and biases
    clip: float | None = 1.0  # the largest norm of the whole gradient
    layer_decay: float = 1.0  # each layer's rate over that of the layer above
    schedule: Schedule = Schedule()

    def __post_init__(self) -> None:
        require_positive(self, "learning_rate", "muon_ratio", "epsilon", "clip", "layer_decay")
        require_share(self, "beta1", "beta2", "weight_decay", "layer_decay")


def by_role(function: Any, parameters: Parameters) -> Parameters:
    """Maps `function(path, leaf)` over the parameters."""
    return jax.tree.map_with_path(lambda path, leaf: function(tuple(key.key for key in path), leaf), parameters)


def is_hidden_matrix(path: Path) -> bool:
    # By role and not by rank: stacked matrices have three axes, and stacked norm scales and tables have two.
    return "blocks" in path and path[-1] == "kernel"


def is_decayed(path: Path) -> bool:
    return path[-1] not in ("bias", "scale")


def build_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """The transformation whose output, times the learning rate, is subtracted from the parameters."""
    if config.bias_correction:
        direction = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    else:
        direction = _uncorrected_adam(config)
    if config.kind == "muon":
        stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
        muon = optax.contrib.scale_by_muon(weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: stacked, tree))
        direction = optax.partition(
            {"adamw": direction, "muon": optax.chain(muon, _scale_by_aspect(config.muon_ratio))},
            lambda tree: by_role(lambda path, _: "muon" if is_hidden_matrix(path) else "adamw", tree),
        )
    return optax.chain(
        _clip(config.clip) if config.clip else optax.identity(),
        direction,
        optax.add_decayed_weights(config.weight_decay, lambda tree: by_role(lambda path, _: is_decayed(path), tree)),
        _scale_by_depth(config.layer_decay) if config.layer_decay < 1 else optax.identity(),
    )


def _clip(limit: float) -> optax.GradientTransformation:
    """Optax's own clipping divides, and XLA then stores a copy of the whole gradient. A product fuses."""
    return optax.stateless(lambda tree, _: optax.tree.scale(jnp.minimum(1, limit / optax.tree.norm(tree)), tree))


def _uncorrected_adam(config: OptimizerConfig) -> optax.GradientTransformation:
    """Adam as BERT and ELECTRA implement it."""

    def update(gradients: Any, moments: Any, parameters: Any = None) -> tuple[Any, Any]:
        first = optax.tree.update_moment(gradients, moments[0], config.beta1, 1)
        second = optax.tree.update_moment(gradients, moments[1], config.beta2, 2)
        direction = jax.tree.map(lambda mean, square: mean / (jnp.sqrt(square) + config.epsilon), first, second)
        return direction, (first, second)

    return optax.GradientTransformation(lambda tree: (optax.tree.zeros_like(tree), optax.tree.zeros_like(tree)), update)


def _scale_by_aspect(ratio: float) -> optax.GradientTransformation:
    """Gives a widening matrix's update as much effect on each output as a square one's."""
    return optax.stateless_with_tree_map(
        lambda update, _: update * (ratio * max(1, update.shape[2] / update.shape[1]) ** 0.5)
    )


def _scale_by_depth(decay: float) -> optax.GradientTransformation:
    """ELECTRA's rates: of L layers, layer i gets decay ** (L + 1 - i), and the embeddings decay ** (L + 2)."""

    def scale(updates: Any, parameters: Any) -> Any:
        paths = jax.tree.leaves_with_path(updates["backbone"])
        layers = max(len(leaf) for path, leaf in paths if any(key.key == "blocks" for key in path))

        def scale_one(path: Path, update: jax.Array) -> jax.Array:
            if "blocks" in path:
                heights = np.arange(len(update) + 1, 1, -1, dtype=np.float32)
                return update * (decay**heights).reshape(-1, *[1] * (update.ndim - 1))
            below_blocks = path[0] == "backbone" and "final_norm" not in path
            return update * decay ** (layers + 2) if below_blocks else update

        return by_role(scale_one, updates)

    return optax.stateless(scale)
