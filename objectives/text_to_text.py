"""Writing an answer after a prompt, with a loss on the answer alone.

                 tokens                 decoder's tokens    targets
encoder-decoder  p q r                  <pad> a b           a b </s>
decoder          p q r a b                                  a b </s>, read at r, a and b
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from isoflop.models.backbones import Decoder, EncoderDecoder
from isoflop.models.config import ModelConfig
from isoflop.models.heads import VocabularyHead
from isoflop.models.layers import gather
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch, Output, cross_entropy
from isoflop.objectives.finetuning import Supervised
from isoflop.objectives.question_answering import Answered


@dataclass(frozen=True)
class TextToText(Supervised):
    architectures = ("decoder", "encoder_decoder")
    head = "vocabulary_head"

    answer_length: int = 256  # of a batch, where it is asked for its shapes

    def examples(self, length: int) -> Answered:
        return Answered(length, per_token=False, dtype=np.int32, targets=self.answer_length)

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        tokens, mask, targets = batch["tokens"], batch["mask"], batch["targets"]
        backbone = (Decoder if model.architecture == "decoder" else EncoderDecoder)(model, name="backbone")
        if isinstance(backbone, Decoder):
            first = mask.sum(1, keepdims=True) - batch["counted"].sum(1, keepdims=True)
            positions = jnp.minimum(first + jnp.arange(targets.shape[1]), tokens.shape[1] - 1)
            hidden = gather(backbone(tokens, mask, noise), positions)
        else:
            hidden = backbone(tokens, mask, jnp.concatenate([batch["pad"], targets[:, :-1]], axis=1), noise)
        logits = VocabularyHead(model, name=self.head)(hidden, backbone.embeddings.words)
        return Output({"task": cross_entropy(logits, targets)})
