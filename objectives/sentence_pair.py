"""Masked language modelling with a question about a pair of texts: BERT's or ALBERT's."""

from dataclasses import dataclass

from isoflop.data.examples import SentencePairs
from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.config import ModelConfig
from isoflop.models.heads import LabelHead, Pooler
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch, Output, Weights, classified, is_best, share
from isoflop.objectives.mlm import MaskedLM, predict_masked


@dataclass(frozen=True)
class NextSentencePrediction(MaskedLM):
    """Is the second text from another document? (Devlin et al. 2019)"""

    def examples(self, length: int) -> SentencePairs:
        return SentencePairs(length, negative="random")

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        batch, weights = super().prepare(batch, special, noise)
        return batch, {**weights, "pair": batch["mask"][:, 0]}

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        hidden, word_logits = predict_masked(model, batch, noise)
        pooled = Pooler(model, name="pooler")(hidden, batch["mask"])
        logits = LabelHead(model, 2, name="pair_head")(pooled)[:, 0]
        labels, rows = batch["pair_labels"], batch["mask"][:, 0]
        return (
            classified("mlm", word_logits, batch["targets"], batch["used"])
            | classified("pair", logits, labels, rows)
            | Output({}, metrics={"pair_recall": share(is_best(logits, labels), rows & (labels == 1))})
        )


@dataclass(frozen=True)
class SentenceOrderPrediction(NextSentencePrediction):
    """Have the two texts changed places? (Lan et al. 2020)"""

    def examples(self, length: int) -> SentencePairs:
        return SentencePairs(length, negative="swap")
