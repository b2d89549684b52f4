"""Prompts in, texts out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from isoflop.decoding.batches import Found, Prompts, decode, limit
from isoflop.decoding.settings import BEAMS, Decoding
from isoflop.pretrained import Model
from isoflop.settings import require

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generation:
    text: str  # the new text only, without special tokens
    ids: list[int]  # without the end token
    ended: bool  # by an end token, and not by running out of tokens
    score: float | None = None  # of a beam search: log-probability / length ** length_penalty
    best: tuple["Generation", ...] = ()  # of a beam search: the `n_best` texts, from this one down


def generate(
    model: Model, prompts: str | Sequence[str], *, stream: Callable[[str], object] | None = None, **settings: Any
) -> list[Generation]:
    """Continues or answers each prompt. `settings` are the fields of `Decoding`, such as `strategy="beam"`.

    With one prompt, `stream` is given its text in pieces, as they become certain.
    """
    decoding, texts = Decoding.of(settings), check_prompts(prompts)
    _check_model(model, decoding)
    require(stream is None or len(texts) == 1, f"Only one prompt can be streamed, not {len(texts)}.")
    tokenizer = model.tokenizer.framed_for(model.config.architecture)
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        if stream and len(text) > shown:
            stream(text[shown:])
            shown = len(text)

    def watch(ids: list[int]) -> None:
        show(tokenizer.decode_settled([index for index in ids if index not in model.tokenizer.ends]))

    encoded = [tokenizer.prompt_ids(text, decoding.chat) for text in texts]
    generations = _generate(model, encoded, decoding, watch if stream and decoding.kind != "beam" else None)
    if stream:
        show(generations[0].text)
    return generations


def generate_ids(model: Model, prompts: Prompts, **settings: Any) -> list[list[int]]:
    """`generate` for prompts that `Tokenizer.prompt_ids` has encoded. Gives the new ids, without the end token."""
    decoding = Decoding.of(settings)
    _check_model(model, decoding)
    return [generation.ids for generation in _generate(model, prompts, decoding, None)]


def check_prompts(prompts: str | Sequence[str]) -> list[str]:
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    for number, text in enumerate(texts):
        which = _name(number, texts)
        require(isinstance(text, str), f"{which} is not text, but {type(text).__name__}.")
        require(text.strip(), f"{which} is empty. Give some text to continue or to answer.")
        require(
            text == text.encode(errors="replace").decode(), f"{which} has bytes that are not UTF-8. Convert it to that."
        )
    return texts


def _generate(
    model: Model, prompts: Prompts, decoding: Decoding, watch: Callable[[list[int]], None] | None
) -> list[Generation]:
    for number, prompt in enumerate(prompts):
        _check_prompt(model, prompt, _name(number, prompts), decoding)
    generations = [_generation(model, found, decoding) for found in decode(model, prompts, decoding, watch)]
    if cut := sum(not each.ended and len(each.ids) < decoding.max_new_tokens for each in generations):
        length = model.config.max_length
        logger.warning(f"{cut:,} of {len(prompts):,} texts stopped at the model's length of {length:,} tokens.")
    return generations


def _generation(model: Model, found: Found, decoding: Decoding) -> Generation:
    best = []
    for ids, score in found[: decoding.n_best or 1]:
        ended = ids[-1] in model.tokenizer.ends
        ids = ids[: len(ids) - ended]
        best.append(Generation(model.tokenizer.decode(ids, special=False), ids, ended, score))
    return replace(best[0], best=tuple(best)) if decoding.kind == "beam" else replace(best[0], score=None)


def _check_model(model: Model, decoding: Decoding) -> None:
    config = model.config
    require(
        config.architecture != "encoder",
        "This model is an encoder, which cannot generate text. Use a T5 or a Llama, or try `isoflop fill-mask`.",
    )
    require(
        config.tied_output or "vocabulary_head" in model.parameters,
        "This model has no language-model head, so it cannot generate text. Use the model that it was tuned from.",
    )
    require(
        "decoder" in model.parameters["backbone"] or "encoder" not in model.parameters["backbone"],
        "Fine-tuning left this model without its decoder, so it cannot generate text. Use `isoflop predict`.",
    )
    most = config.vocabulary_size - len(model.tokenizer.ends)
    require((decoding.beams or BEAMS) <= most, f"This model's vocabulary fills only {most} beams. Use fewer.")


def _check_prompt(model: Model, prompt: Sequence[int], which: str, decoding: Decoding) -> None:
    config = model.config
    require(len(prompt), f"{which} has no tokens. Give some text to continue or to answer.")
    both = ", prompt and new text together" * (config.architecture == "decoder")
    require(
        len(prompt) <= config.max_length and limit(model, prompt, decoding) > 0,
        f"{which} has {len(prompt):,} tokens, and the model's length is {config.max_length:,}{both}. Shorten it.",
    )
    require(
        min(prompt) >= 0 and max(prompt) < config.vocabulary_size,
        f"{which} has ids outside the model's vocabulary of {config.vocabulary_size:,}. Use the model's own tokenizer.",
    )


def _name(number: int, prompts: Sequence[object]) -> str:
    return "The prompt" if len(prompts) == 1 else f"Prompt {number + 1}"
