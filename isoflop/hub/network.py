"""A backbone with heads on it, as one module. Its parameters are those of a `Model`."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from isoflop.models.backbones import Decoder, Encoder, EncoderDecoder
from isoflop.models.config import ModelConfig
from isoflop.models.heads import DiscriminatorHead, LabelHead, Pooler, Transform, VocabularyHead
from isoflop.models.stack import Parameters


class WithHeads(nn.Module):
    config: ModelConfig
    heads: tuple[str, ...]  # top-level keys of the parameters
    labels: int = 2  # of the classifier or tagger

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,  # int [batch, length]
        mask: jax.Array,  # bool [batch, length]
        second: jax.Array | None = None,  # int: an encoder's segments, or an encoder-decoder's decoder tokens
    ) -> dict[str, jax.Array]:
        """The output of the backbone and of each head, under the key of its parameters."""
        config, heads = self.config, self.heads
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
        if "tagger_transform" in heads:
            hidden = Transform(config, config.width, name="tagger_transform")(hidden)
        for name, labels in {"pair_head": 2, "classifier": self.labels}.items():
            if name in heads:
                outputs[name] = LabelHead(config, labels, name=name)(outputs["pooler"])[:, 0]
        for name, labels in {"span_head": 2, "tagger": self.labels}.items():
            if name in heads:
                outputs[name] = LabelHead(config, labels, name=name)(hidden)
        return outputs

    @nn.nowrap
    def shapes(self) -> Parameters:
        """The parameter tree, with nothing allocated."""
        tokens, mask = jax.ShapeDtypeStruct((1, 2), jnp.int32), jax.ShapeDtypeStruct((1, 2), bool)
        return dict(jax.eval_shape(self.init, jax.random.key(0), tokens, mask, tokens)["params"])
