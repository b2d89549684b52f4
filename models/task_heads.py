"""A backbone under a task's head, wired as in Transformers' class for that task, so that weights go in and out."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from isoflop.models.backbones import Decoder, Encoder, EncoderDecoder
from isoflop.models.config import ModelConfig
from isoflop.models.heads import LabelHead, Pooler, Transform
from isoflop.models.layers import gather
from isoflop.models.noise import Noise
from isoflop.models.packing import is_packed, members
from isoflop.models.stack import Parameters

TASK_HEADS = ("classifier", "tagger", "span_head")  # top-level keys of the parameters


class Inputs(NamedTuple):
    tokens: jax.Array  # int [batch, length]
    mask: jax.Array  # bool [batch, length]; for an encoder, it may be packed
    segments: jax.Array | None  # int [batch, length]
    pad: jax.Array  # int [batch, 1]: the padding token, from which an encoder-decoder's decoder also starts


def task_logits(config: ModelConfig, head: str, labels: int, inputs: Inputs, noise: Noise | None) -> jax.Array:
    """[batch, labels] from a classifier ([batch, texts, labels] if packed), else [batch, length, labels].

    Call it inside a compact Flax module.
    """
    if head == "classifier":
        # Only a decoder's classifier has no pooler under it, and no bias.
        bias = config.architecture != "decoder"
        logits = LabelHead(config, labels, bias, name=head)(_summary(config, inputs, noise), noise)
        return logits if is_packed(inputs.mask) else logits[:, 0]
    hidden = _states(config, inputs, noise, encoder_only=head == "tagger")
    if config.pooler == "transform":
        hidden = Transform(config, config.width, name="tagger_transform")(hidden)
    return LabelHead(config, labels, name=head)(hidden, noise)


def _states(config: ModelConfig, inputs: Inputs, noise: Noise | None, encoder_only: bool) -> jax.Array:
    """[batch, length, width]. An encoder-decoder is read at its encoder, or at a decoder that is fed the same text."""
    tokens, mask, segments, pad = inputs
    if config.architecture == "encoder":
        return Encoder(config, name="backbone")(tokens, mask, segments, noise)
    if config.architecture == "decoder":
        return Decoder(config, name="backbone")(tokens, mask, noise)
    backbone = EncoderDecoder(config, name="backbone")
    if encoder_only:
        return backbone.encode(tokens, mask, noise)
    return backbone(tokens, mask, jnp.concatenate([pad, tokens[:, :-1]], axis=1), noise)


def _summary(config: ModelConfig, inputs: Inputs, noise: Noise | None) -> jax.Array:
    """[batch, texts, width]: what stands for each text."""
    tokens, mask, segments, pad = inputs
    if config.architecture == "encoder":
        first = members(mask).argmax(-1) if config.pooling == "first" else None
        return Pooler(config, name="pooler")(
            Encoder(config, name="backbone")(tokens, mask, segments, noise, first), mask
        )
    hidden = _states(config, inputs, noise, encoder_only=False)
    if config.architecture == "decoder":  # Transformers knows its padding by the id, which may be the end token's too
        return _last(hidden, mask & (tokens != pad))
    return Pooler(replace(config, pooling="first", bias=True), name="pooler")(_last(hidden, mask), mask)


def _last(hidden: jax.Array, among: jax.Array) -> jax.Array:
    return gather(hidden, jnp.max(among * jnp.arange(among.shape[1]), axis=1, keepdims=True))


def mean_pooled_logits(config: ModelConfig, labels: int, inputs: Inputs, noise: Noise | None) -> jax.Array:
    """[batch, labels]: the classifier that isoflop 0.1.0 put on a decoder, or on an encoder-decoder's encoder."""
    hidden = _states(config, inputs, noise, encoder_only=True)
    pooled = Pooler(replace(config, pooling="mean"), name="pooler")(hidden, inputs.mask)
    return LabelHead(config, labels, name="classifier")(pooled, noise)[:, 0]


def is_mean_pooled(config: ModelConfig, parameters: Parameters) -> bool:
    """Whether these are the weights of `mean_pooled_logits`."""
    if "classifier" not in parameters or config.architecture == "encoder":
        return False
    return "pooler" in parameters if config.architecture == "decoder" else "decoder" not in parameters["backbone"]


def label_count(head: Parameters) -> int:
    return head["output"]["kernel"].shape[1]
