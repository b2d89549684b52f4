"""Masked language modelling (Devlin et al. 2019), with a fresh mask every time an example is seen."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.backbones import Encoder
from isoflop.models.config import ModelConfig
from isoflop.models.heads import VocabularyHead
from isoflop.models.layers import gather
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch, Objective, Output, Weights, classified
from isoflop.objectives.masking import choose, put, random_words
from isoflop.settings import require, require_positive, require_share


@dataclass(frozen=True)
class MaskedLM(Objective):
    mask_rate: float = 0.15  # of the tokens that are not special
    random_share: float = 0.1  # of the chosen tokens become a random word
    kept_share: float = 0.1  # stay as they are; the rest become [MASK]
    whole_words: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "mask_rate")
        require_share(self, "mask_rate", "random_share", "kept_share")
        require(self.random_share + self.kept_share <= 1, "random_share and kept_share must add up to 1 at most.")

    def check(self, model: ModelConfig, special: SpecialTokens) -> None:
        super().check(model, special)
        require(special.mask is not None, f"{type(self).__name__} needs a tokenizer that has a mask token.")

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        """Adds `masked` [batch, length], and `positions`, `used` and `targets` [batch, slots]."""
        assert special.mask is not None
        positions, used = choose(batch, self.mask_rate, self.whole_words, noise)
        targets = gather(batch["tokens"], positions)
        fate = noise.fold("fate").split(positions).uniform()
        random = random_words(special, noise.fold("word").split(positions).uniform())
        shown = jnp.where(fate < self.random_share, random, special.mask)
        masked = put(batch["tokens"], positions, used & (fate < 1 - self.kept_share), shown)
        return {**batch, "masked": masked, "positions": positions, "used": used, "targets": targets}, {"mlm": used}

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        _, logits = predict_masked(model, batch, noise, everywhere=False)
        return classified("mlm", logits, batch["targets"], batch["used"])


def predict_masked(
    model: ModelConfig, batch: Batch, noise: Noise | None, everywhere: bool = True
) -> tuple[jax.Array, jax.Array]:
    """The backbone's output, `everywhere` or at the chosen positions, and logits [batch, slots, vocabulary]."""
    encoder, positions = Encoder(model, name="backbone"), batch["positions"]
    hidden = encoder(batch["masked"], batch["mask"], batch["segments"], noise, at=None if everywhere else positions)
    chosen = gather(hidden, positions) if everywhere else hidden
    return hidden, VocabularyHead(model, name="vocabulary_head")(chosen, encoder.embeddings.words)
