"""A task's rows as token ids. A target of None stands for a row that is only to be predicted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoflop.data.tokenizer import Tokenizer
from isoflop.models.config import ModelConfig
from isoflop.tasks.task import Split

LONGEST_QUESTION = 64  # tokens


@dataclass(frozen=True)
class Reading:
    """How a model reads rows and answers them."""

    length: int  # tokens of a text or a prompt. Passages, and sentences to tag, are read in windows
    answer_length: int = 0  # tokens of a span, or of a written answer
    stride: int = 0  # tokens of a passage that one window shares with the next
    beams: int = 0  # of a written answer; 1 is greedy


@dataclass(slots=True)  # a frozen one is slower to make, and there is one for each row
class Example:
    row: int  # in the split. A row that is read in windows becomes several examples
    ids: list[int]
    segments: list[int]
    target: Any  # a label, a number, each word's tag, a span's two ends, or the ids of an answer
    places: Sequence[int] | None = None  # of the targets, where a row has a number of its own
    truncated: bool = False
    passage: int = 0  # the position at which a window of a passage starts
    characters: np.ndarray | None = None  # int [tokens of that window, 2]: where each starts and ends in the passage
    answer_length: int = 0


def texts(split: Split, tokenizer: Tokenizer, model: ModelConfig, reading: Reading) -> list[Example]:
    first, *second = zip(*split.inputs, strict=True)
    encoded = tokenizer.encode_inputs(first, second[0] if second else None, reading.length)
    return [
        Example(row, text.ids, text.segments, target or 0, truncated=text.truncated)
        for row, (text, target) in enumerate(zip(encoded, split.targets, strict=True))
    ]


def sentences(split: Split, tokenizer: Tokenizer, model: ModelConfig, reading: Reading) -> Iterator[Example]:
    """Cuts a sentence between words, so that every word is tagged however long the sentence is."""
    room, offset = tokenizer.room(reading.length, texts=1), tokenizer.frame([-1])[0].index(-1)
    for row, words in enumerate(tokenizer.encode_words(split.inputs)):
        index, tags = 0, split.targets[row] or [0] * len(words)
        while index < len(words):
            pieces: list[int] = []
            first, starts = index, []
            while index < len(words) and len(pieces) + len(words[index][:room]) <= room:
                starts.append(offset + len(pieces))
                pieces += words[index][:room]
                index += 1
            yield Example(row, *tokenizer.frame(pieces), list(tags[first:index]), starts)


def passages(split: Split, tokenizer: Tokenizer, model: ModelConfig, reading: Reading) -> Iterator[Example]:
    """The question before each window of its passage. The first of a row's answers is the target."""
    questions, contexts = zip(*split.inputs, strict=True)
    distinct = list(dict.fromkeys(contexts))
    encoded = {
        context: (encoding.ids, np.array(encoding.offsets, np.int32).reshape(-1, 2))
        for context, encoding in zip(distinct, tokenizer.encode_with_offsets(distinct), strict=True)
    }
    both = tokenizer.room(reading.length, texts=2)
    for row, whole in enumerate(tokenizer.encode([question.lstrip() for question in questions])):
        question = whole[: min(LONGEST_QUESTION, both // 2)]
        room, offset = both - len(question), tokenizer.frame(question, [-1])[0].index(-1)
        ids, characters = encoded[contexts[row]]
        span, shared = _span(split.targets[row], characters), min(reading.stride, room // 2)
        for start in range(0, max(1, len(ids) - shared), room - shared):
            inside = start <= span[0] <= span[1] < start + room
            yield Example(
                row,
                *tokenizer.frame(question, ids[start : start + room]),
                target=[offset + end - start if inside else 0 for end in span],
                truncated=len(question) < len(whole),
                passage=offset,
                characters=characters[start : start + room],
            )


def _span(answers: Sequence[tuple[int, str]] | None, characters: np.ndarray) -> tuple[int, int]:
    """The first and last token that the first answer touches, or -1 twice."""
    first, text = answers[0] if answers else (0, "")
    [touched] = np.nonzero((characters[:, 1] > first) & (characters[:, 0] < first + len(text)))
    return (int(touched[0]), int(touched[-1])) if len(touched) else (-1, -1)


def answered_prompts(split: Split, tokenizer: Tokenizer, model: ModelConfig, reading: Reading) -> Iterator[Example]:
    """Each prompt with its first reference, if it has any. A decoder reads the two as one text."""
    joined = model.architecture == "decoder"
    for prompt, (text,), references in zip(
        _prompts(split, tokenizer, reading), split.inputs, split.targets, strict=True
    ):
        if references is None:
            yield prompt
            continue
        spaced = joined and not tokenizer.chat_template and not text[-1:].isspace()
        [whole] = tokenizer.encode([tokenizer.space * spaced + references[0]])
        # An answer that is cut loses its end token, and so does not teach the model to stop there.
        answer = [*whole, tokenizer.special.end][: reading.answer_length]
        ids, cut = prompt.ids + answer[:-1] * joined, prompt.truncated or len(answer) <= len(whole)
        yield Example(prompt.row, ids, [0] * len(ids), answer, range(len(answer)), cut, answer_length=len(answer))


def _prompts(split: Split, tokenizer: Tokenizer, reading: Reading) -> Iterator[Example]:
    """What `generate` feeds a model. A long one keeps its start and its end, since either may hold the instruction."""
    length, tail = reading.length, max(1, reading.length // 4)
    tokenizer.room(length, texts=1)
    for row, (prompt,) in enumerate(split.inputs):
        whole = tokenizer.prompt_ids(prompt) or [tokenizer.special.end]
        ids = whole[: length - tail] + whole[-tail:] if len(whole) > length else whole
        yield Example(row, ids, [0] * len(ids), None, truncated=len(ids) < len(whole))
