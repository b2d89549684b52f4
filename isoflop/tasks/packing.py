"""An encoder's examples packed end to end, so that one compiled shape serves all lengths with hardly any padding."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from isoflop.models.config import ModelConfig
from isoflop.models.packing import most_texts
from isoflop.objectives.base import Batch
from isoflop.tasks.batching import enclosing, row_flops
from isoflop.tasks.encoding import Example

SHORT_ROWS = (64, 128, 256, 512, 1024, 2048)
SLOWER_ATTENTION = 4  # its products, with the softmax between them, over others of as many FLOPs

Places = dict[int, Any]  # for each example of a batch, the index of its part of the output


def row_lengths(model: ModelConfig, sizes: np.ndarray, compilation: float) -> list[int]:
    """For `sizes` [count, 2], the longest first. Attention costs less in a short row, which may repay compiling it."""
    lengths, step = sizes[:, 0], SHORT_ROWS[0]
    longest = min(-(-enclosing(sizes, model)[0] // step) * step, model.max_length)

    def saved(length: int) -> float:
        shapes = np.array([(longest, 0), (length, 0)])
        return (
            -SLOWER_ATTENTION * np.diff(row_flops(model, shapes) / shapes[:, 0])[0] * lengths[lengths <= length].sum()
        )

    short = max(SHORT_ROWS, key=saved)
    return [longest, short] if saved(short) > compilation else [longest]


def packed_batches(
    examples: Sequence[Example], lengths: list[int], tokens: int, devices: int, pad: int, pooled: bool
) -> Iterator[tuple[Places, Batch]]:
    """Batches of about so many `tokens` on each device. A `pooled` output has one entry a text, and not a token."""
    waiting = _Waiting(examples)
    for length, shorter in zip(lengths, [*lengths[1:], -1], strict=True):
        own = sum(size * len(indices) for size, indices in waiting.by_size.items() if size > shorter)
        rows = devices * min(max(1, tokens // length), 1 << (own // (length * devices)).bit_length())
        while waiting.sizes and waiting.sizes[-1] > shorter:
            batch = {name: np.zeros((rows, length), np.int32) for name in ("tokens", "segments", "mask")}
            batch["tokens"][:], places = pad, {}
            for row in range(rows):
                end = 0
                for text in range(most_texts(length)):
                    if (index := waiting.take(length - end)) is None:
                        break
                    example = examples[index]
                    used = np.s_[row, end : (end := end + len(example.ids))]
                    batch["tokens"][used], batch["segments"][used] = example.ids, example.segments
                    batch["mask"][used], places[index] = text + 1, (row, text) if pooled else used
            yield places, batch


class _Waiting:
    """The examples that are in no batch yet."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.by_size: dict[int, list[int]] = defaultdict(list)
        for index, example in enumerate(examples):
            self.by_size[len(example.ids)].append(index)
        self.sizes = sorted(self.by_size)

    def take(self, room: int) -> int | None:
        """The longest that fits, if any does."""
        place = bisect_right(self.sizes, room) - 1
        if place < 0:
            return None
        indices = self.by_size[self.sizes[place]]
        if len(indices) == 1:
            del self.sizes[place]
        return indices.pop()
