"""Distilling a masked language model into a smaller one, as DistilBERT did (Sanh et al. 2019)."""

from dataclasses import dataclass, field, replace

import flax.linen as nn
import jax
import numpy as np
import optax

from isoflop.data.special_tokens import SpecialTokens
from isoflop.errors import UserError
from isoflop.models.config import ModelConfig
from isoflop.models.noise import Noise
from isoflop.models.stack import Parameters
from isoflop.objectives.base import Batch, Load, Output, Weights, classified
from isoflop.objectives.mlm import MaskedLM, predict_masked
from isoflop.settings import require, require_positive

PARTS = ("backbone", "vocabulary_head")
# What a student must have in common with the teacher whose weights it starts from.
INHERITED = (
    *("width", "feed_forward_width", "heads", "key_heads", "width_per_head", "table_width", "shared_block"),
    *("embedding_norm", "positions", "position_offset", "norm", "norm_first", "bias", "gated", "tied_output"),
)


class Teacher(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        return jax.lax.stop_gradient(predict_masked(self.config, batch, noise=None))


@dataclass(frozen=True)
class Distillation(MaskedLM):
    frozen = ("teacher",)

    # A Hub name or a run folder. As a "source", it enters a run's hash by its content and not by its path.
    teacher: str = field(default="", metadata={"source": True})
    temperature: float = 2.0
    soft_weight: float = 5.0
    mlm_weight: float = 2.0
    cosine_weight: float = 1.0
    start_from_teacher: bool = True
    teacher_model: ModelConfig | None = None  # filled in by `resolved`

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "temperature")
        for name in ("soft_weight", "mlm_weight", "cosine_weight"):
            require(getattr(self, name) >= 0, f"{name} must not be negative, as {getattr(self, name)} is.")

    def resolved(self, load: Load) -> "Distillation":
        require(self.teacher, "Distillation needs a teacher. Set objective.teacher to a Hub name or a run folder.")
        teacher = load(self.teacher)
        require(
            teacher.config.architecture == "encoder" and "vocabulary_head" in teacher.parameters,
            f"The teacher {self.teacher} is not a masked language model. Choose an encoder with a vocabulary head.",
        )
        return replace(self, teacher_model=teacher.config)

    def check(self, model: ModelConfig, special: SpecialTokens) -> None:
        super().check(model, special)
        teacher = self._teacher_model

        def compare(names: tuple[str, ...], otherwise: str, at_most: bool = False) -> None:
            for name in names:
                own, theirs = getattr(model, name), getattr(teacher, name)
                require(
                    own <= theirs if at_most else own == theirs,
                    f"The student has {name}={own} and the teacher has {name}={theirs}. Make them equal{otherwise}.",
                )

        compare(("vocabulary_size",), " by using the teacher's tokenizer")
        if teacher.positions == "learned":
            compare(("max_length",), "", at_most=True)
        if self.cosine_weight:
            compare(("width",), ", or set objective.cosine_weight=0 and objective.start_from_teacher=false")
        if self.start_from_teacher:
            compare(INHERITED, ", or set objective.start_from_teacher=false")
            compare(("layers", "segments"), ", or set objective.start_from_teacher=false", at_most=True)

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        batch, weights = super().prepare(batch, special, noise)
        cosine = {"cosine": batch["mask"]} if self.cosine_weight else {}
        return batch, {**weights, "soft": batch["used"], **cosine}

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        hidden, logits = predict_masked(model, batch, noise)
        teacher = Teacher(replace(self._teacher_model, kernels=model.kernels), name="teacher")
        teacher_hidden, teacher_logits = teacher(batch)
        softened = (jax.nn.log_softmax(values / self.temperature) for values in (logits, teacher_logits))
        # The square of the temperature keeps the size of the gradient as the temperature changes.
        losses = {"soft": self.temperature**2 * optax.losses.kl_divergence_with_log_targets(*softened)}
        if self.cosine_weight:
            losses["cosine"] = optax.losses.cosine_distance(hidden, teacher_hidden, epsilon=1e-8)
        scales = {"soft": self.soft_weight, "mlm": self.mlm_weight, "cosine": self.cosine_weight}
        return classified("mlm", logits, batch["targets"], batch["used"]) | Output(losses, scales)

    def starting_parameters(self, parameters: Parameters, model: ModelConfig, load: Load) -> Parameters:
        loaded = load(self.teacher)
        teacher = {name: loaded.parameters[name] for name in PARTS}
        student = {name: parameters[name] for name in PARTS}
        if self.start_from_teacher:
            student = _inherit(student, model, teacher, loaded.config.layers)
        return {**parameters, **student, "teacher": teacher}

    def finished_parameters(self, parameters: Parameters) -> Parameters:
        return {name: part for name, part in parameters.items() if name != "teacher"}

    @property
    def _teacher_model(self) -> ModelConfig:
        if self.teacher_model is None:
            raise UserError("Distillation has not read its teacher. Use `objective.resolved(isoflop.load)`.")
        return self.teacher_model


def _inherit(student: Parameters, model: ModelConfig, teacher: Parameters, teacher_layers: int) -> Parameters:
    """Copies of the teacher's weights in the student's shapes, with evenly spaced layers from the first to the last."""
    layers = np.linspace(0, teacher_layers - 1, model.layers).round().astype(int)
    sources = dict(jax.tree.leaves_with_path(teacher))

    def copy(path: jax.tree_util.KeyPath, own: jax.Array) -> jax.Array:
        rows = np.arange(len(own))
        if any(step.key == "blocks" for step in path) and not model.shared_block:
            absent = model.layers - len(own)  # the first layer may have no attention norm
            rows = layers[absent:] - absent
        return sources[path][rows]

    return jax.tree.map_with_path(copy, student)
