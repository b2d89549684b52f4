"""The kinds of example that objectives ask for. Row r of a batch is a pure function of the seed and indices[r].

Every batch has these [rows, length] arrays:
    tokens       int32
    mask         bool: not padding, which is only ever on the right
    segments     int32
    content      bool: neither padding nor a special token
    word_starts  bool
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from isoflop.data.mixtures import deal, part_seed
from isoflop.data.pair_windows import PairWindows, pair_windows
from isoflop.data.shuffling import random_below, shuffled
from isoflop.data.store import Split, TokenStore
from isoflop.data.tokenizer import Tokenizer
from isoflop.errors import UserError, unknown

Batch = dict[str, np.ndarray]

NEGATIVES = ("random", "swap")
LABEL_STREAM, STRANGER_STREAM = 1, 2  # keep one example's random draws apart


class Examples(ABC):
    """A kind of example says how to draw from one store. Drawing from a mixture follows from that."""

    def batch(self, store: TokenStore, split: str, seed: int, indices: np.ndarray) -> Batch:
        if not (parts := store.parts(split)):
            raise UserError(f"No part of the mixture has a {split} split. It takes two or more documents.")
        dealt = list(deal(indices, [share for _, share in parts]))
        # A part with no row is asked too, so that the first batch finds whatever is wrong with any part.
        batches = [
            self._batch(part, split, part_seed(seed, number), places)
            for number, ((part, _), (_, places)) in enumerate(zip(parts, dealt, strict=True))
        ]
        order = np.argsort(np.concatenate([rows for rows, _ in dealt]))
        return {key: np.concatenate([batch[key] for batch in batches])[order] for key in batches[0]}

    def count(self, store: TokenStore, split: str) -> int:
        """The number of examples in one epoch, which for a mixture ends when any part starts to repeat."""
        return min((round(self._count(part, split) / share) for part, share in store.parts(split)), default=0)

    @abstractmethod
    def placeholder(self, rows: int) -> Batch:
        """A batch's keys, shapes and types, for tracing."""

    @abstractmethod
    def _batch(self, store: TokenStore, split: str, seed: int, indices: np.ndarray) -> Batch: ...

    @abstractmethod
    def _count(self, store: TokenStore, split: str) -> int: ...


@dataclass(frozen=True)
class Packed(Examples):
    """Consecutive windows of the token stream, with no padding. The last one wraps round to the stream's start."""

    length: int
    framed: bool = True  # with the tokenizer's template around the text, as in [CLS] text [SEP]

    def _batch(self, store: TokenStore, split: str, seed: int, indices: np.ndarray) -> Batch:
        stream = _filled_split(store, split).tokens
        width = self._width(store)
        windows = shuffled(indices, self._count(store, split), seed)
        text = stream[(windows[:, None] * width + np.arange(width)) % len(stream)]
        slots = [-1] * width
        ids, segments = store.tokenizer.frame(slots) if self.framed else (slots, [0] * width)
        template = np.array(ids, np.int32)
        tokens = np.tile(template, (len(windows), 1))
        tokens[:, template < 0] = text
        row_segments = np.tile(np.array(segments, np.int32), (len(windows), 1))
        return _with_marks(store.tokenizer, tokens, np.ones(tokens.shape, bool), row_segments)

    def _count(self, store: TokenStore, split: str) -> int:
        return -(-store.tokens(split) // self._width(store))

    def placeholder(self, rows: int) -> Batch:
        return _placeholder(rows, self.length)

    def _width(self, store: TokenStore) -> int:
        return store.tokenizer.room(self.length, texts=1) if self.framed else self.length


@dataclass(frozen=True)
class SentencePairs(Examples):
    """Two runs of whole sentences. `pair_labels`, int32 [rows], is 0 where the second follows the first, else 1.

    Half are negative: with "random" the second run is from another document (BERT's next-sentence prediction), and
    with "swap" the two change places (ALBERT's sentence-order prediction).
    """

    length: int
    negative: Literal["random", "swap"]

    def __post_init__(self) -> None:
        if self.negative not in NEGATIVES:
            raise unknown("kind of negative pair", self.negative, NEGATIVES)

    def _batch(self, store: TokenStore, split: str, seed: int, indices: np.ndarray) -> Batch:
        stream = _filled_split(store, split).tokens
        table = self._windows(store, split)
        if not len(table.starts):
            raise UserError(
                f"No document in the {split} split of {store.folder} has two sentences in a row that fit in "
                f"{self.length} tokens. Use a greater length, longer documents, or an objective without sentence pairs."
            )
        windows = shuffled(indices, len(table.starts), seed)
        labels = random_below(2, seed, LABEL_STREAM, indices).astype(np.int32)
        starts, cuts, ends = table.starts[windows], table.cuts[windows], table.ends[windows]
        second_starts = cuts
        if self.negative == "random":
            second_starts = np.where(labels, table.strangers(windows, seed, STRANGER_STREAM, indices), cuts)

        tokens = np.full((len(windows), self.length), store.tokenizer.special.pad, np.int32)
        mask, segments = np.zeros(tokens.shape, bool), np.zeros_like(tokens)
        for row, label in enumerate(labels):
            first = stream[starts[row] : cuts[row]].tolist()
            second = stream[second_starts[row] :][: ends[row] - cuts[row]].tolist()
            if label and self.negative == "swap":
                first, second = second, first
            ids, row_segments = store.tokenizer.frame(first, second)
            tokens[row, : len(ids)], segments[row, : len(ids)], mask[row, : len(ids)] = ids, row_segments, True
        return _with_marks(store.tokenizer, tokens, mask, segments) | {"pair_labels": labels}

    def _count(self, store: TokenStore, split: str) -> int:
        return len(self._windows(store, split).starts)

    def placeholder(self, rows: int) -> Batch:
        return _placeholder(rows, self.length) | {"pair_labels": np.zeros(rows, np.int32)}

    def _windows(self, store: TokenStore, split: str) -> PairWindows:
        return pair_windows(store.split(split), store.tokenizer.room(self.length, texts=2), self.negative)


def _filled_split(store: TokenStore, split: str) -> Split:
    if not store.tokens(split):
        raise UserError(f"The {split} split of {store.folder} is empty. It takes a corpus of two or more documents.")
    return store.split(split)


def _with_marks(tokenizer: Tokenizer, tokens: np.ndarray, mask: np.ndarray, segments: np.ndarray) -> Batch:
    content = mask & np.isin(tokens, tokenizer.special.all, invert=True, kind="table")
    word_starts = mask & tokenizer.word_starts[tokens]
    return {"tokens": tokens, "mask": mask, "segments": segments, "content": content, "word_starts": word_starts}


def _placeholder(rows: int, length: int) -> Batch:
    numbers = {name: np.zeros((rows, length), np.int32) for name in ("tokens", "segments")}
    return numbers | {name: np.ones((rows, length), bool) for name in ("mask", "content", "word_starts")}
