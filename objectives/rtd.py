"""ELECTRA's replaced-token detection (Clark et al. 2020)."""

from dataclasses import dataclass, replace
from typing import Literal

import flax.linen as nn
import jax
import optax

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.backbones import Embeddings, Encoder
from isoflop.models.config import ModelConfig
from isoflop.models.heads import DiscriminatorHead, VocabularyHead
from isoflop.models.noise import Noise, fold
from isoflop.models.stack import Parameters, Stack
from isoflop.objectives.base import Batch, Output, Ratio, Weights, cross_entropy, is_best, share
from isoflop.objectives.masking import put, sample
from isoflop.objectives.mlm import MaskedLM
from isoflop.settings import require, require_positive


@dataclass(frozen=True)
class Corrupted:
    """What the generator made of a batch, and what the backbone made of that."""

    generator: Output  # the term "mlm" and the generator's metrics
    replaced: jax.Array  # bool [batch, length]; a sample equal to the original token counts as original
    hidden: jax.Array  # the backbone's output
    words: jax.Array  # the word table as the backbone sees it


class Correction(nn.Module):
    """Adds a learned difference to embedding weights, through which alone the gradient then flows."""

    @nn.compact
    def __call__(self, weights: Parameters) -> Parameters:
        zeros = optax.tree.zeros_like
        difference = {name: self.variable("params", name, zeros, part).value for name, part in weights.items()}
        return optax.tree.add(jax.lax.stop_gradient(weights), difference)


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

    def corrupt(self, model: ModelConfig, batch: Batch, noise: Noise | None, at: jax.Array | None = None) -> Corrupted:
        """Runs the generator, and then the backbone on its samples, with output at the positions `at` or at all."""
        backbone = Encoder(model, name="backbone")
        logits = self._generate(backbone, batch, fold(noise, "generator"))
        tokens = put(batch["tokens"], batch["positions"], batch["used"], sample(logits, batch["draws"]))
        replaced = tokens != batch["tokens"]
        metrics = {
            "generator_accuracy": share(is_best(logits, batch["targets"]), batch["used"]),
            "replaced": share(replaced, batch["mask"]),
        }
        generator = Output({"mlm": cross_entropy(logits, batch["targets"])}, metrics=metrics)

        embeddings = backbone.embeddings
        if self.sharing == "disentangled":
            weights = Correction(name="correction")(dict(embeddings.variables["params"]))
            embeddings = Embeddings(model, parent=None).bind({"params": weights})
        hidden = backbone.encoder(embeddings(tokens, batch["segments"], noise), batch["mask"], noise, at)
        return Corrupted(generator, replaced, hidden, embeddings.words)

    def finished_parameters(self, parameters: Parameters) -> Parameters:
        if "correction" not in parameters:
            return parameters
        finished, shared = dict(parameters), parameters["backbone"]["embeddings"]
        backbone = {**parameters["backbone"], "embeddings": optax.tree.add(shared, finished.pop("correction"))}
        return {**finished, "backbone": backbone, "generator_embeddings": shared}

    def _generate(self, backbone: Encoder, batch: Batch, noise: Noise | None) -> jax.Array:
        """The generator's logits [batch, slots, vocabulary]."""
        config = backbone.config if self.sharing == "all" else self.generator(backbone.config)
        embeddings = Embeddings(config, name="generator_embeddings") if self.sharing == "none" else backbone.embeddings
        stack = backbone.encoder if self.sharing == "all" else Stack(config, config.layers, name="generator")
        hidden = stack(embeddings(batch["masked"], batch["segments"], noise), batch["mask"], noise, batch["positions"])
        return VocabularyHead(config, name="generator_head")(hidden, embeddings.words)


@dataclass(frozen=True)
class ReplacedTokenDetection(GeneratorObjective):
    discriminator_weight: float = 50.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "discriminator_weight")

    def judged(self, batch: Batch) -> jax.Array:
        """bool [batch, length]: where the discriminator has a loss."""
        return batch["mask"]

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        batch, weights = super().prepare(batch, special, noise)
        return batch, {**weights, "rtd": self.judged(batch)}

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        corrupted = self.corrupt(model, batch, noise)
        logits = DiscriminatorHead(model, name="discriminator_head")(corrupted.hidden)
        return corrupted.generator | Output(
            losses={"rtd": optax.sigmoid_binary_cross_entropy(logits, corrupted.replaced)},
            scales={"rtd": self.discriminator_weight},
            metrics=detection_metrics((logits > 0) & self.judged(batch), corrupted.replaced),
        )


def detection_metrics(flagged: jax.Array, replaced: jax.Array) -> dict[str, Ratio]:
    return {"discriminator_precision": share(replaced, flagged), "discriminator_recall": share(flagged, replaced)}
