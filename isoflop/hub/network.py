"""A backbone with heads on it, as one module. Its parameters are those of a `Model`."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from isoflop.models.backbones import Decoder, Encoder, EncoderDecoder
from isoflop.models.config import ModelConfig
from isoflop.models.heads import DiscriminatorHead, LabelHead, Pooler, VocabularyHead
from isoflop.models.stack import Parameters
from isoflop.models.task_heads import TASK_HEADS, Inputs, task_logits


class WithHeads(nn.Module):
    config: ModelConfig
    heads: tuple[str, ...]  # top-level keys of the parameters
    labels: int = 2  # of the classifier or tagger
    pad: int = 0

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,  # int [batch, length]
        mask: jax.Array,  # bool [batch, length]
        second: jax.Array | None = None,  # int: an encoder's segments, or an encoder-decoder's decoder tokens
    ) -> dict[str, jax.Array]:
        """The output of the backbone and of each head, under the key of its parameters. A task's head runs alone."""
        config, heads = self.config, self.heads
        if task := next((head for head in TASK_HEADS if head in heads), None):
            inputs = Inputs(tokens, mask, second, jnp.full((len(tokens), 1), self.pad))
            return {task: task_logits(config, task, 2 if task == "span_head" else self.labels, inputs, None)}
        kind = {"encoder": Encoder, "decoder": Decoder, "encoder_decoder": EncoderDecoder}[config.architecture]
        backbone = kind(config, name="backbone")
        hidden = backbone(tokens, mask) if kind is Decoder else backbone(tokens, mask, second)
        outputs = {"backbone": hidden}
        if "vocabulary_head" in heads:
            head = VocabularyHead(config, name="vocabulary_head")
            outputs["vocabulary_head"] = head(hidden, backbone.embeddings.words)
        if "discriminator_head" in heads:
            outputs["discriminator_head"] = DiscriminatorHead(config, name="discriminator_head")(hidden)
        if "pooler" in heads:
            outputs["pooler"] = Pooler(config, name="pooler")(hidden, mask)
        if "pair_head" in heads:
            outputs["pair_head"] = LabelHead(config, 2, name="pair_head")(outputs["pooler"])[:, 0]
        return outputs

    @nn.nowrap
    def shapes(self) -> Parameters:
        """The parameter tree, with nothing allocated."""
        tokens, mask = jax.ShapeDtypeStruct((1, 2), jnp.int32), jax.ShapeDtypeStruct((1, 2), bool)
        return dict(jax.eval_shape(self.init, jax.random.key(0), tokens, mask, tokens)["params"])
