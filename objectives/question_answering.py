"""Extractive question answering (Devlin et al. 2019): the first and the last token of the answer in a passage."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from isoflop.models.config import ModelConfig
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch, Output, cross_entropy
from isoflop.objectives.finetuning import Labelled, Supervised


@dataclass(frozen=True)
class Answered(Labelled):
    """The shapes of a batch with several targets a row."""

    targets: int

    def placeholder(self, rows: int) -> Batch:
        shape = (rows, self.targets)
        return super().placeholder(rows) | {"targets": np.zeros(shape, self.dtype), "counted": np.zeros(shape, bool)}


@dataclass(frozen=True)
class QuestionAnswering(Supervised):
    """A row's two targets are positions. Both are 0 in a window that does not hold the answer."""

    head = "span_head"

    labels: int = 2

    def examples(self, length: int) -> Answered:
        return Answered(length, per_token=False, dtype=np.int32, targets=2)

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        # Padding is no candidate, or the loss would depend on how much there is.
        logits = jnp.where(batch["mask"][:, None], self.logits(model, batch, noise).mT, -1e30)
        return Output({"task": cross_entropy(logits, batch["targets"])}, predictions=logits.argmax(-1))
