"""Predicting each token from those before it, on packed documents."""

from dataclasses import dataclass

from isoflop.data.examples import Packed
from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.backbones import Decoder
from isoflop.models.config import ModelConfig
from isoflop.models.heads import VocabularyHead
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch, Objective, Output, Weights, classified


@dataclass(frozen=True)
class CausalLM(Objective):
    architectures = ("decoder",)

    def examples(self, length: int) -> Packed:
        return Packed(length + 1, framed=False)  # the extra token is only a target

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        tokens, used = batch["tokens"], batch["mask"][:, 1:]
        return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:], "mask": used}, {"lm": used}

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        decoder = Decoder(model, name="backbone")
        hidden = decoder(batch["tokens"], batch["mask"], noise)
        logits = VocabularyHead(model, name="vocabulary_head")(hidden, decoder.embeddings.words)
        return classified("lm", logits, batch["targets"], batch["mask"])
