"""Fine-tuning objectives. A batch has `targets`, and `counted` to say which of them are real."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.config import Architecture, ModelConfig
from isoflop.models.noise import Noise
from isoflop.models.stack import Parameters
from isoflop.models.task_heads import Inputs, is_mean_pooled, label_count, mean_pooled_logits, task_logits
from isoflop.objectives.base import Batch, Objective, Output, Weights, cross_entropy
from isoflop.pretrained import Model


@dataclass(frozen=True)
class Labelled:
    """The shapes of a fine-tuning batch."""

    length: int
    per_token: bool
    dtype: type

    def placeholder(self, rows: int) -> Batch:
        inputs = (rows, self.length)
        targets = inputs if self.per_token else (rows,)
        return {
            "tokens": np.zeros(inputs, np.int32),
            "segments": np.zeros(inputs, np.int32),
            "mask": np.zeros(inputs, bool),
            "targets": np.zeros(targets, self.dtype),
            "counted": np.zeros(targets, bool),
        }


@dataclass(frozen=True)
class Supervised(Objective):
    architectures: ClassVar[tuple[Architecture, ...]] = ("encoder", "decoder", "encoder_decoder")
    head: ClassVar[str] = "classifier"  # or "tagger", or "span_head" with 2 labels

    labels: int = 1
    mean_pooled: bool = False  # only `head_of` sets this, for a classifier that isoflop 0.1.0 trained

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        return {**batch, "pad": jnp.full((len(batch["tokens"]), 1), special.pad)}, {"task": batch["counted"]}

    def logits(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> jax.Array:
        """On a prepared batch: [batch, labels] from a classifier, else [batch, length, labels]."""
        inputs = Inputs(batch["tokens"], batch["mask"], batch["segments"], batch["pad"])
        if self.mean_pooled:
            return mean_pooled_logits(model, self.labels, inputs, noise)
        return task_logits(model, self.head, self.labels, inputs, noise)

    def record(self, model: ModelConfig) -> dict[str, Any]:
        """What a run's record needs so that it is not taken for that of a run with the mean-pooled classifier."""
        is_new = self.head == "classifier" and model.architecture != "encoder" and not self.mean_pooled
        return {"pooling": "last"} if is_new else {}


@dataclass(frozen=True)
class Classification(Supervised):
    """One label for a text or a pair of texts."""

    def examples(self, length: int) -> Labelled:
        return Labelled(length, per_token=False, dtype=np.int32)

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        logits = self.logits(model, batch, noise)
        return Output({"task": cross_entropy(logits, batch["targets"])}, predictions=logits.argmax(-1))


@dataclass(frozen=True)
class Similarity(Supervised):
    """One number for a pair of texts. The head learns (target - centre) / spread, and is scaled back at the end."""

    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, targets: list[float], model: ModelConfig) -> "Similarity":
        """Fine-tuning moves a head's output by a few units at most, so other ranges than STS-B's are standardised."""
        values = np.array(targets)
        if not len(values) or not np.ptp(values) or (np.abs(values).max() <= 5 and values.std() >= 0.1):
            return cls()
        centre = values.mean() * (model.architecture != "decoder")  # a decoder's head has no bias to hold it
        return cls(centre=float(f"{centre:.6g}"), spread=float(f"{np.sqrt(np.square(values - centre).mean()):.6g}"))

    def record(self, model: ModelConfig) -> dict[str, Any]:
        scaled = (self.centre, self.spread) != (0, 1)
        return super().record(model) | ({"centre": self.centre, "spread": self.spread} if scaled else {})

    def finished_parameters(self, parameters: Parameters) -> Parameters:
        output = parameters["classifier"]["output"]
        scaled = {name: part * self.spread + self.centre * (name == "bias") for name, part in output.items()}
        return {**parameters, "classifier": {"output": scaled}}

    def examples(self, length: int) -> Labelled:
        return Labelled(length, per_token=False, dtype=np.float32)

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        values = self.logits(model, batch, noise)[:, 0]
        targets = (batch["targets"] - self.centre) / self.spread
        return Output({"task": jnp.square(values - targets)}, predictions=values * self.spread + self.centre)


@dataclass(frozen=True)
class Tagging(Supervised):
    """One label for each word, read at its first piece."""

    head = "tagger"

    def examples(self, length: int) -> Labelled:
        return Labelled(length, per_token=True, dtype=np.int32)

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        logits = self.logits(model, batch, noise)
        return Output({"task": cross_entropy(logits, batch["targets"])}, predictions=logits.argmax(-1))


def head_of(model: Model) -> Supervised | None:
    """The objective that runs the model's classifier or tagger, if it has one."""
    if "classifier" in model.parameters:
        labels = label_count(model.parameters["classifier"])
        kind = Classification if model.labels or labels > 1 else Similarity
        return kind(labels, is_mean_pooled(model.config, model.parameters))
    return Tagging(label_count(model.parameters["tagger"])) if "tagger" in model.parameters else None
