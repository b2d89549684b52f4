"""ELECTRA's replaced-token detection (Clark et al. 2020)."""

from dataclasses import dataclass, replace
from typing import Literal

import jax
import optax

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.backbones import Embeddings, Encoder
from isoflop.models.config import ModelConfig
from isoflop.models.heads import DiscriminatorHead, VocabularyHead
from isoflop.models.noise import Noise, fold
from isoflop.models.stack import Stack
from isoflop.objectives.base import Batch, Output, Ratio, Weights, cross_entropy, is_best, share
from isoflop.objectives.masking import put, sample
from isoflop.objectives.mlm import MaskedLM
from isoflop.settings import require, require_positive


@dataclass(frozen=True)
class Corrupted:
    """What the generator made of a batch."""

    tokens: jax.Array  # [batch, length], with samples at the chosen positions
    replaced: jax.Array  # bool [batch, length]; a sample equal to the original token counts as original
    losses: jax.Array  # the generator's, [batch, slots]
    metrics: dict[str, Ratio]


@dataclass(frozen=True)
class GeneratorObjective(MaskedLM):
    """Trains a backbone on text in which a small masked language model has filled in the chosen positions."""

    random_share: float = 0.0
    kept_share: float = 0.15
    generator_width: float = 0.25  # as a share of the backbone's
    generator_depth: float = 1.0
    # "all" makes the backbone its own generator. "disentangled" is DeBERTaV3's: the backbone reads the generator's
    # embeddings without changing them, and learns a correction.
    sharing: Literal["embeddings", "none", "all", "disentangled"] = "embeddings"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "generator_width", "generator_depth")
        require(
            self.sharing != "all" or self.generator_width == self.generator_depth == 1,
            "With sharing=all the generator is the backbone itself. Set generator_width=1 and generator_depth=1.",
        )

    def generator(self, model: ModelConfig) -> ModelConfig:
        width = max(2, 2 * round(model.width * self.generator_width / 2))
        # Heads keep the backbone's width where they can, as in the paper.
        most = max(1, width // model.width_per_head)
        heads = next(heads for heads in range(most, 0, -1) if width % (2 * heads) == 0)
        return replace(
            model,
            layers=max(1, round(model.layers * self.generator_depth)),
            width=width,
            feed_forward_width=max(1, model.feed_forward_width * width // model.width),
            heads=heads,
            key_value_heads=None,
            head_width=None,
            embedding_width=model.table_width,
        )

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        batch, weights = super().prepare(batch, special, noise)
        return {**batch, "draws": noise.fold("sample").split(batch["positions"]).uniform(2)}, weights

    def corrupt(self, backbone: Encoder, batch: Batch, noise: Noise | None) -> Corrupted:
        model, noise = backbone.config, fold(noise, "generator")
        config = model if self.sharing == "all" else self.generator(model)
        shared = self.sharing in ("embeddings", "all")
        embeddings = backbone.embeddings if shared else Embeddings(config, name="generator_embeddings")
        stack = backbone.encoder if self.sharing == "all" else Stack(config, config.layers, name="generator")
        hidden = stack(embeddings(batch["masked"], batch["segments"], noise), batch["mask"], noise, batch["positions"])
        logits = VocabularyHead(config, name="generator_head")(hidden, embeddings.words)
        tokens = put(batch["tokens"], batch["positions"], batch["used"], sample(logits, batch["draws"]))
        replaced = tokens != batch["tokens"]
        metrics = {
            "generator_accuracy": share(is_best(logits, batch["targets"]), batch["used"]),
            "replaced": share(replaced, batch["mask"]),
        }
        return Corrupted(tokens, replaced, cross_entropy(logits, batch["targets"]), metrics)


@dataclass(frozen=True)
class ReplacedTokenDetection(GeneratorObjective):
    discriminator_weight: float = 50.0

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        batch, weights = super().prepare(batch, special, noise)
        return batch, {**weights, "rtd": batch["mask"]}

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        backbone = Encoder(model, name="backbone")
        corrupted = self.corrupt(backbone, batch, noise)
        hidden = backbone(corrupted.tokens, batch["mask"], batch["segments"], noise)
        logits = DiscriminatorHead(model, name="discriminator_head")(hidden)
        flagged = (logits > 0) & batch["mask"]
        return Output(
            losses={"mlm": corrupted.losses, "rtd": optax.sigmoid_binary_cross_entropy(logits, corrupted.replaced)},
            scales={"rtd": self.discriminator_weight},
            metrics={
                **corrupted.metrics,
                "discriminator_precision": share(corrupted.replaced, flagged),
                "discriminator_recall": share(flagged, corrupted.replaced),
            },
        )
