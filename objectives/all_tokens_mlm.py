"""The ELECTRA paper's ablation "All-Tokens MLM": is it the loss at every position that helps, or the binary task?"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.config import ModelConfig
from isoflop.models.heads import DiscriminatorHead, VocabularyHead
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch, Output, Weights, cross_entropy
from isoflop.objectives.rtd import GeneratorObjective, detection_metrics


@dataclass(frozen=True)
class AllTokensMLM(GeneratorObjective):
    """Predicts the original at every position of the generator's text, by a gated mix of a softmax and a copy."""

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        batch, weights = super().prepare(batch, special, noise)
        return batch, {**weights, "lm": batch["mask"]}

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        corrupted = self.corrupt(model, batch, noise)
        logits = VocabularyHead(model, name="vocabulary_head")(corrupted.hidden, corrupted.words)
        gate = DiscriminatorHead(model, name="discriminator_head")(corrupted.hidden)
        # The log-probabilities of reaching the original through the softmax, and by copying.
        predicted = jax.nn.log_sigmoid(gate) - cross_entropy(logits, batch["tokens"])
        copied = jax.nn.log_sigmoid(-gate)
        return corrupted.generator | Output(
            losses={"lm": -jnp.where(corrupted.replaced, predicted, jnp.logaddexp(predicted, copied))},
            metrics=detection_metrics((gate > 0) & batch["mask"], corrupted.replaced),
        )
