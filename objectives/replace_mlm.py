"""The ELECTRA paper's ablation "Replace MLM": what is gained by never showing [MASK]?"""

from dataclasses import dataclass

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.config import ModelConfig
from isoflop.models.heads import VocabularyHead
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch, Output, Weights, classified
from isoflop.objectives.rtd import GeneratorObjective


@dataclass(frozen=True)
class ReplaceMLM(GeneratorObjective):
    """Masked language modelling with a generator's samples in place of [MASK]."""

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        batch, weights = super().prepare(batch, special, noise)
        return batch, {**weights, "lm": batch["used"]}

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        corrupted = self.corrupt(model, batch, noise, at=batch["positions"])
        logits = VocabularyHead(model, name="vocabulary_head")(corrupted.hidden, corrupted.words)
        return corrupted.generator | classified("lm", logits, batch["targets"], batch["used"])
