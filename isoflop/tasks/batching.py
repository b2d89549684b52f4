"""Examples in batches of like length, padded to a few shapes that are worth compiling."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from isoflop.models.config import ModelConfig
from isoflop.objectives.base import Batch
from isoflop.objectives.finetuning import Supervised
from isoflop.objectives.text_to_text import TextToText
from isoflop.tasks.encoding import Example

# Rows are sorted by length within groups of this many batches: little padding, and still a new mix every epoch.
BATCHES_PER_GROUP = 20
MOST_SHAPES = 8
COMMON_LENGTHS, RARE_SHARE = (16, 32, 48, 64, 128, 256), 0.08

Shape = tuple[int, int]  # a row's tokens, and those of a written answer


@dataclass(frozen=True, eq=False)
class Examples:
    examples: Sequence[Example]
    objective: Supervised
    pad: int
    weights: np.ndarray | None = None  # each example's chance of being drawn

    @cached_property
    def sizes(self) -> np.ndarray:
        """int [examples, 2]: the least shape that holds each."""
        return np.array([(len(example.ids), example.answer_length) for example in self.examples])

    def batch(self, indices: np.ndarray, rows: int, shape: Shape) -> Batch:
        """The examples at `indices`, followed by rows that do not count."""
        batch = sized(self.objective, shape).examples(shape[0]).placeholder(rows)
        batch["tokens"][:], batch["mask"][:, 0] = self.pad, True
        for row, index in enumerate(indices):
            example = self.examples[index]
            used = np.s_[row, : len(example.ids)]
            batch["tokens"][used], batch["segments"][used], batch["mask"][used] = example.ids, example.segments, True
            scored = row if example.places is None else np.s_[row, example.places]
            batch["targets"][scored], batch["counted"][scored] = example.target, True
        return batch

    def shuffled(self, rows: int, generator: np.random.Generator) -> Iterator[np.ndarray]:
        """Each batch's indices, epoch after epoch. An example occurs once in each, or as often as its weight says."""
        while True:
            order, size = generator.permutation(len(self.examples)), rows * BATCHES_PER_GROUP
            if self.weights is not None:
                order = generator.permutation(drawn(self.weights, len(order), generator))
            groups = np.split(order, range(size, len(order), size))
            groups = [group[np.argsort(self.sizes[group].sum(1), kind="stable")] for group in groups]
            batches = [batch for group in groups for batch in np.split(group, range(rows, len(group), rows))]
            yield from (batches[index] for index in generator.permutation(len(batches)))

    def least_shapes(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        """int [batches, 2]"""
        return np.array([self.sizes[batch].max(0) for batch in batches])

    def typical_batches(self, rows: int) -> np.ndarray:
        """int [batches, 2]: the least shapes of an epoch's batches, whatever order the examples came in.

        So runs that differ only in their seed choose the same shapes, and share their compiled programs.
        """
        order, generator = np.lexsort(self.sizes.T), np.random.default_rng(0)
        weights = None if self.weights is None else self.weights[order]
        ordered = replace(self, examples=[self.examples[index] for index in order], weights=weights)
        return ordered.least_shapes(islice(ordered.shuffled(rows, generator), math.ceil(len(order) / rows)))


def sized(objective: Supervised, shape: Shape) -> Supervised:
    """The objective whose `examples(length)` have this shape."""
    return replace(objective, answer_length=shape[1]) if isinstance(objective, TextToText) else objective


def drawn(weights: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """`count` indices at even steps through the weights, so any run of neighbours gets its share to within one."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends / ends[-1], (np.arange(count) + generator.random()) / count, side="right")


def rounded_up(sizes: np.ndarray) -> np.ndarray:
    """To a multiple of 8, or to one of 8 steps between powers of two, so that other files meet the same shapes."""
    steps = 2 ** np.maximum(3, np.log2(np.maximum(sizes, 1)).astype(int) - 3)
    return -(-sizes // steps) * steps


def row_flops(model: ModelConfig, shapes: np.ndarray) -> np.ndarray:
    """Roughly what a forward pass of one row costs at each of `shapes` [..., 2]. It weighs choices, and is no price."""
    length, answer = shapes[..., 0], shapes[..., 1]
    block = 2 * model.width * (4 * model.width + (2 + model.gated) * model.feed_forward_width + 2.0 * length)
    positions = length + answer * (model.architecture == "encoder_decoder")
    return model.layers * block * positions + 2.0 * model.width * model.vocabulary_size * answer


def compilation_flops(model: ModelConfig, training: bool, unrolled: bool = True) -> float:
    """The work that two cores could do while they compile one more shape."""
    blocks = (model.layers if unrolled else 1) * (2.5 if model.architecture == "encoder_decoder" else 1)
    return 1e11 * (1.5 + blocks) if training else 2e10 * (2 + blocks)


def choose_shapes(model: ModelConfig, sizes: np.ndarray, largest: Shape, compilation: float) -> list[Shape]:
    """Shapes for `sizes` [count, 2], the cheapest first and `largest` last.

    Shapes are added for as long as the padding that one more saves costs more than its `compilation`.
    """
    candidates, counts = np.unique(np.minimum(rounded_up(sizes), largest), axis=0, return_counts=True)
    fits = (candidates[:, None] >= candidates).all(-1)
    costs = np.where(fits, row_flops(model, candidates)[:, None], np.inf)  # [shape, size]
    fallback = float(row_flops(model, np.array(largest)))

    def with_best(chosen: list[int]) -> tuple[float, list[int]]:
        now = costs[chosen].min(0, initial=fallback)
        totals = np.minimum(costs, now) @ counts
        return totals.min() + (len(chosen) + 1) * compilation, [*chosen, int(totals.argmin())]

    total = fallback * len(sizes)
    chosen: list[int] = []
    while len(chosen) < MOST_SHAPES - 1:
        better, more = with_best(chosen)
        for _ in 2 * more:  # an early choice is seldom the best one beside the later ones
            better, more = with_best(more[1:])
        if better >= total:
            break
        total, chosen = better, more
    shapes = sorted(candidates[chosen], key=lambda shape: float(row_flops(model, shape)))
    return [*((int(length), int(answer)) for length, answer in shapes), largest]


def common_shapes(sizes: np.ndarray, largest: Shape) -> list[Shape]:
    """Shapes for `sizes` [count, 2] from a fixed list, which other tasks meet too. Rare ones are left out."""
    shapes, held = [], 0.0
    for length in COMMON_LENGTHS:
        share = float(np.mean(sizes[:, 0] <= length))
        if length < largest[0] and share - held >= RARE_SHARE:
            shapes.append((length, 0))
            held = share
    return [*shapes, largest]


def enclosing(sizes: np.ndarray, model: ModelConfig) -> Shape:
    length, answer = rounded_up(sizes.max(0))
    return min(int(length), model.max_length), int(answer)


def first_fit(shapes: Sequence[Shape], sizes: np.ndarray) -> np.ndarray:
    """For each of `sizes` [count, 2], the index of the first shape that holds it."""
    return (sizes[:, None] <= np.array(shapes)).all(-1).argmax(1)
