"""Finds the runs of whole sentences for sentence-pair examples, such that lengths say nothing of labels."""

import logging
import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from isoflop.data.shuffling import random_below, random_bits
from isoflop.data.store import Split

logger = logging.getLogger(__name__)

CUT_ATTEMPTS = 8
_FOUND: WeakKeyDictionary[Split, dict[tuple[int, str], "PairWindows"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class PairWindows:
    """Window i is tokens starts[i] to ends[i] of one document, cut in two at cuts[i]. All arrays are [windows].

    They are sorted by `keys`: the second run's length * `sources`, plus the source (the document) that they are from.
    """

    starts: np.ndarray
    cuts: np.ndarray
    ends: np.ndarray
    keys: np.ndarray
    sources: int

    def strangers(self, windows: np.ndarray, *randomness: int | np.ndarray) -> np.ndarray:
        """[n]: for each of `windows` [n], where a second run of just the same length starts in another document."""
        keys = self.keys[windows]
        lowest = keys - keys % self.sources
        first, own, after_own, after = np.searchsorted(self.keys, [lowest, keys, keys + 1, lowest + self.sources])
        choices = (after - first) - (after_own - own)
        chosen = first + random_below(np.maximum(choices, 1), *randomness)
        chosen += np.where(chosen >= own, after_own - own, 0)
        # Only a split of a few sentences has no such run. It borrows from the start of the next window.
        count = len(self.keys)
        return np.where(choices > 0, self.cuts[chosen % count], self.starts[(windows + 1) % count])


def pair_windows(split: Split, room: int, negative: str) -> PairWindows:
    """Every window of two or more sentences and at most `room` tokens."""
    found = _FOUND.setdefault(split, {})
    if (room, negative) not in found:
        found[room, negative] = _find_windows(split, room, negative)
    return found[room, negative]


def _find_windows(split: Split, room: int, negative: str) -> PairWindows:
    document, first, after = _sentence_runs(split, room)
    starts = split.sentences[first]
    ends = split.sentences[after] - (after == split.documents[document + 1])  # without the document's end token
    # With one document there is no other to draw from, and any other window stands in for it.
    source = document if len(np.unique(document)) > 1 else np.arange(len(document))
    sources = int(source.max(initial=0)) + 1

    cuts = np.zeros_like(starts)
    telling = np.ones(len(starts), bool)
    for attempt in range(CUT_ATTEMPTS):
        drawn = first + 1 + random_below(after - first - 1, attempt, first)
        cuts = np.where(telling, split.sentences[drawn], cuts)
        keys = (ends - cuts) * sources + source
        telling = _unmirrored(cuts - starts, ends - cuts, room) if negative == "swap" else _unmatched(keys, sources)
    kept = np.flatnonzero(telling if telling.all() else ~telling)  # a tiny split keeps what it has
    kept = kept[np.argsort(keys[kept], kind="stable")]
    logger.info(f"Sentence pairs: {len(kept):,} windows with {(ends - starts)[kept].sum():,} tokens")
    return PairWindows(starts[kept], cuts[kept], ends[kept], keys[kept], sources)


def _sentence_runs(split: Split, room: int) -> np.ndarray:
    """[3, runs]: each run's document, first sentence, and the sentence after its last. All documents go in step."""
    sentences = split.sentences
    document = np.arange(len(split.documents) - 1)
    first = split.documents[:-1]
    runs = [np.empty((3, 0), np.int64)]
    while len(document):
        stop = split.documents[document + 1]
        document_end = sentences[stop] - 1
        is_last = document_end - sentences[first] <= room
        after = np.where(is_last, stop, np.searchsorted(sentences, sentences[first] + room, side="right") - 1)
        # A document's last run is filled from behind, with sentences that the run before it has too.
        filled = np.maximum(np.searchsorted(sentences, document_end - room), split.documents[document])
        start = np.where(is_last, filled, first)
        runs.append(np.stack([document, start, after])[:, after - start >= 2])
        first = np.maximum(after, first + 1)
        document, first = document[first < stop], first[first < stop]
    return np.concatenate(runs, axis=1)


def _unmatched(keys: np.ndarray, sources: int) -> np.ndarray:
    """bool [windows]: those whose second run has a length that no other source has."""
    return np.bincount(np.unique(keys) // sources)[keys // sources] < 2


def _unmirrored(first_lengths: np.ndarray, second_lengths: np.ndarray, room: int) -> np.ndarray:
    """bool [windows]: the surplus, without which runs of lengths (a, b) are as common as runs of lengths (b, a).

    Titles are short, and the sentence that opens a window is the one that did not fit in the last, so is often long.
    """
    count = len(first_lengths)
    grain = -(-room // (math.isqrt(count) + 1))  # a small split has too few windows to match lengths exactly
    first, second = first_lengths // grain, second_lengths // grain
    shapes, mirrored = first * room + second, second * room + first
    order = np.lexsort((random_bits(np.arange(count)), shapes))
    ordered = shapes[order]
    ranks = np.empty(count, np.int64)  # each window's place among those of its shape
    ranks[order] = np.arange(count) - np.searchsorted(ordered, ordered)
    return ranks >= np.searchsorted(ordered, mirrored, side="right") - np.searchsorted(ordered, mirrored)
