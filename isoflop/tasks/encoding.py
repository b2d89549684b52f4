"""A task's rows as token ids, and batches of them grouped by length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from isoflop.data.tokenizer import Tokenizer
from isoflop.objectives.base import Batch
from isoflop.objectives.finetuning import Labelled
from isoflop.tasks.task import Kind, Split

# Rows are sorted by length within groups of this many batches: little padding, and still a new mix every epoch.
BATCHES_PER_GROUP = 20


@dataclass(frozen=True)
class Example:
    row: int  # in the split. A sentence too long to tag at once becomes several examples
    ids: list[int]
    segments: list[int]
    target: Any  # a label, a number, or the tag of each word
    word_starts: list[int] | None = None  # the position of each word's first piece
    truncated: bool = False


@dataclass(frozen=True, eq=False)
class Examples:
    examples: list[Example]
    shape: Labelled  # with the greatest length
    pad: int
    shortest: int  # no batch is padded to less

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(example.ids) for example in self.examples])

    def bucket(self, indices: np.ndarray) -> int:
        """The padded length: a power of two, so that few programs are compiled."""
        longest = int(self.lengths[indices].max())
        return min(max(self.shortest, 1 << (longest - 1).bit_length()), self.shape.length)

    def batch(self, indices: np.ndarray, rows: int) -> Batch:
        """The examples at `indices`, followed by rows that do not count."""
        batch = Labelled(self.bucket(indices), self.shape.per_token, self.shape.dtype).placeholder(rows)
        batch["tokens"][:], batch["mask"][:, 0] = self.pad, True
        for row, index in enumerate(indices):
            example = self.examples[index]
            used = np.s_[row, : len(example.ids)]
            batch["tokens"][used], batch["segments"][used], batch["mask"][used] = example.ids, example.segments, True
            scored = row if example.word_starts is None else np.s_[row, example.word_starts]
            batch["targets"][scored], batch["counted"][scored] = example.target, True
        return batch

    def by_length(self, indices: np.ndarray, rows: int) -> list[np.ndarray]:
        ordered = indices[np.argsort(self.lengths[indices], kind="stable")]
        return np.split(ordered, range(rows, len(ordered), rows))

    def shuffled(self, rows: int, generator: np.random.Generator) -> Iterator[np.ndarray]:
        """Each batch's indices, epoch after epoch. Every example occurs once in each."""
        while True:
            order, size = generator.permutation(len(self.examples)), rows * BATCHES_PER_GROUP
            groups = np.split(order, range(size, len(order), size))
            batches = [batch for group in groups for batch in self.by_length(group, rows)]
            yield from (batches[index] for index in generator.permutation(len(batches)))


def encode(split: Split, kind: Kind, tokenizer: Tokenizer, length: int) -> list[Example]:
    if kind == "tagging":
        sentences = zip(tokenizer.encode_words([list(words) for words in split.inputs]), split.targets, strict=True)
        return [
            example
            for row, (words, tags) in enumerate(sentences)
            for example in _windows(row, words, tags, tokenizer, length)
        ]
    first, *second = zip(*split.inputs, strict=True)
    encoded = tokenizer.encode_inputs(first, second[0] if second else None, length)
    return [
        Example(row, text.ids, text.segments, target, truncated=text.truncated)
        for row, (text, target) in enumerate(zip(encoded, split.targets, strict=True))
    ]


def _windows(
    row: int, words: list[list[int]], tags: Sequence[int], tokenizer: Tokenizer, length: int
) -> Iterator[Example]:
    """Cuts a sentence between words, so that every word is tagged however long the sentence is."""
    room, offset = tokenizer.room(length, texts=1), tokenizer.frame([-1])[0].index(-1)
    index = 0
    while index < len(words):
        pieces: list[int] = []
        first, starts = index, []
        while index < len(words) and len(pieces) + len(words[index][:room]) <= room:
            starts.append(offset + len(pieces))
            pieces += words[index][:room]
            index += 1
        yield Example(row, *tokenizer.frame(pieces), list(tags[first:index]), starts)
