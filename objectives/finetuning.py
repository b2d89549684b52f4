"""Fine-tuning objectives. A batch has `targets`, and `counted` to say which of them are real."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.backbones import Decoder, Encoder, EncoderDecoder
from isoflop.models.config import Architecture, ModelConfig
from isoflop.models.heads import LabelHead, Pooler, Transform
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch, Objective, Output, Weights, cross_entropy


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

    labels: int = 1

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        return batch, {"task": batch["counted"]}

    def hidden(self, model: ModelConfig, batch: Batch, noise: Noise | None, at: jax.Array | None = None) -> jax.Array:
        """[batch, length, width]. An encoder-decoder is read at its encoder, and only an encoder uses `at`."""
        if model.architecture == "encoder":
            return Encoder(model, name="backbone")(batch["tokens"], batch["mask"], batch["segments"], noise, at)
        if model.architecture == "decoder":
            return Decoder(model, name="backbone")(batch["tokens"], batch["mask"], noise)
        return EncoderDecoder(model, name="backbone").encode(batch["tokens"], batch["mask"], noise)

    def text_logits(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> jax.Array:
        """[batch, labels]"""
        if model.architecture != "encoder":
            model = replace(model, pooling="mean")  # no first token stands for the whole text there
        first = jnp.zeros((len(batch["tokens"]), 1), int) if model.pooling == "first" else None
        pooled = Pooler(model, name="pooler")(self.hidden(model, batch, noise, first), batch["mask"])
        return LabelHead(model, self.labels, name="classifier")(pooled, noise)[:, 0]


@dataclass(frozen=True)
class Classification(Supervised):
    """One label for a text or a pair of texts."""

    def examples(self, length: int) -> Labelled:
        return Labelled(length, per_token=False, dtype=np.int32)

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        logits = self.text_logits(model, batch, noise)
        return Output({"task": cross_entropy(logits, batch["targets"])}, predictions=logits.argmax(-1))


@dataclass(frozen=True)
class Similarity(Supervised):
    """One number for a pair of texts."""

    def examples(self, length: int) -> Labelled:
        return Labelled(length, per_token=False, dtype=np.float32)

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        values = self.text_logits(model, batch, noise)[:, 0]
        return Output({"task": jnp.square(values - batch["targets"])}, predictions=values)


@dataclass(frozen=True)
class Tagging(Supervised):
    """One label for each word, read at its first piece."""

    def examples(self, length: int) -> Labelled:
        return Labelled(length, per_token=True, dtype=np.int32)

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        hidden = self.hidden(model, batch, noise)
        if model.pooler == "transform":
            hidden = Transform(model, model.width, name="tagger_transform")(hidden)
        logits = LabelHead(model, self.labels, name="tagger")(hidden, noise)
        return Output({"task": cross_entropy(logits, batch["targets"])}, predictions=logits.argmax(-1))
