"""Runs a trained model on text, in true float32."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np

from isoflop.data.tokenizer import Tokenizer
from isoflop.models.backbones import Decoder, Encoder, EncoderDecoder
from isoflop.models.config import Kernels, ModelConfig
from isoflop.models.heads import DiscriminatorHead, VocabularyHead
from isoflop.models.stack import Parameters
from isoflop.pretrained import Model
from isoflop.settings import require

MASK = "[MASK]"  # stands for any tokenizer's mask token
SHORTEST_BUCKET = 16
BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Candidate:
    token: str
    probability: float  # that it belongs at the mask


@dataclass(frozen=True)
class Verdict:
    token: str
    probability: float  # that it was replaced


def hidden_states(model: Model, texts: Sequence[str]) -> list[np.ndarray]:
    """For each text, the last layer's output: float32 [tokens, width], framing tokens such as [CLS] included.

    An encoder-decoder gives its encoder's output.
    """
    require(not isinstance(texts, str), "hidden_states takes a list of texts. Put the one text in a list.")
    return _run(model, _encode(model, texts))


def fill_mask(model: Model, text: str, top: int = 5) -> list[list[Candidate]]:
    """For each [MASK] in the text, the `top` likeliest tokens, best first."""
    tokenizer, mask = model.tokenizer, model.tokenizer.special.mask
    require(top > 0, f"top must be above 0, not {top}.")
    require(
        model.config.architecture == "encoder" and "vocabulary_head" in model.parameters,
        "This model has no masked-language-model head, so it cannot fill a mask. Use an encoder pre-trained with mlm.",
    )
    require(mask is not None, "This model's tokenizer has no mask token. Use an encoder pre-trained with mlm.")
    assert mask is not None
    [ids] = _encode(model, [text.replace(MASK, tokenizer.pieces([mask])[0])])
    require(mask in ids, f"The text has no mask to fill. Write {MASK} in place of a word.")
    [hidden] = _run(model, [ids])
    words = model.parameters["backbone"]["embeddings"]["words"]
    rows = _word_probabilities(_plain(model), model.parameters["vocabulary_head"], words, hidden[np.equal(ids, mask)])
    return [
        [Candidate(_spell(tokenizer, index), float(row[index])) for index in np.argsort(-row, kind="stable")[:top]]
        for row in np.asarray(rows)[:, : tokenizer.size]  # the table's spare rows are no tokens
    ]


def replaced_tokens(model: Model, text: str) -> list[Verdict]:
    """A discriminator's verdict on each token of the text, less framing tokens such as [CLS]."""
    require(
        "discriminator_head" in model.parameters,
        "This model has no discriminator head, so it cannot spot replaced tokens. Use a model pre-trained with rtd.",
    )
    [ids] = _encode(model, [text])
    [probabilities] = _run(model, [ids], discriminate=True)
    framing = (model.tokenizer.special.start, model.tokenizer.special.end)
    return [
        Verdict(_spell(model.tokenizer, index), float(probability))
        for index, probability in zip(ids, probabilities, strict=True)
        if index not in framing
    ]


def _spell(tokenizer: Tokenizer, index: int) -> str:
    return tokenizer.decode([index]).strip() or tokenizer.pieces([index])[0]


def _encode(model: Model, texts: Sequence[str]) -> list[list[int]]:
    tokenizer = model.tokenizer.framed_for(model.config.architecture)
    rows, limit = [encoded.ids for encoded in tokenizer.encode_inputs(texts)], model.config.max_length
    for number, ids in enumerate(rows, start=1):
        which = "The text" if len(rows) == 1 else f"Text {number}"
        require(
            len(ids) <= limit, f"{which} has {len(ids):,} tokens, and the model reads {limit:,}. Shorten or split it."
        )
    return rows


def _run(model: Model, rows: list[list[int]], discriminate: bool = False) -> list[np.ndarray]:
    """Each row's outputs, without padding. Lengths and batch sizes are powers of two, so few shapes are compiled."""
    keys = ("backbone", "discriminator_head") if discriminate else ("backbone",)
    parameters = jax.device_put({key: model.parameters[key] for key in keys})
    lengths = [min(max(_power_of_two(len(ids)), SHORTEST_BUCKET), model.config.max_length) for ids in rows]
    results: dict[int, np.ndarray] = {}
    for length in set(lengths):
        bucket = [number for number, padded in enumerate(lengths) if padded == length]
        size = min(_power_of_two(len(bucket)), max(1, BATCH_TOKENS // length))
        for start in range(0, len(bucket), size):
            numbers = bucket[start : start + size]
            tokens, mask = (
                np.full((size, length), model.tokenizer.special.pad, np.int32),
                np.zeros((size, length), bool),
            )
            for slot, number in enumerate(numbers):
                tokens[slot, : len(rows[number])], mask[slot, : len(rows[number])] = rows[number], True
            outputs = np.asarray(_forward(_plain(model), parameters, tokens, mask))
            results |= {number: outputs[slot][mask[slot]] for slot, number in enumerate(numbers)}
    return [results[number] for number in range(len(rows))]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _plain(model: Model) -> ModelConfig:
    return replace(model.config, kernels=Kernels())


@partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _forward(config: ModelConfig, parameters: Parameters, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    """Hidden states [batch, length, width] or, given a discriminator's head, its probabilities [batch, length]."""
    variables = {"params": parameters["backbone"]}
    if config.architecture == "encoder_decoder":
        return EncoderDecoder(config).bind(variables).encode(tokens, mask)
    hidden = (Encoder if config.architecture == "encoder" else Decoder)(config).bind(variables)(tokens, mask)
    if "discriminator_head" not in parameters:
        return hidden
    return jax.nn.sigmoid(DiscriminatorHead(config).bind({"params": parameters["discriminator_head"]})(hidden))


@partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _word_probabilities(config: ModelConfig, head: Parameters, words: jax.Array, hidden: jax.Array) -> jax.Array:
    """[masks, width] -> [masks, vocabulary]"""
    return jax.nn.softmax(VocabularyHead(config).bind({"params": head})(hidden, words))
