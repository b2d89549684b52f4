"""The gap between two curves of score against compute: where it closes, and how sure that is.

A curve joins its budgets' mean scores by straight lines in log FLOPs, and ends where they end. The gap's standard
error is the jackknife's, which leaves out one whole seed at a time, at every budget and on both curves. An interval
holds the FLOPs at which a t test cannot tell the gap from zero (as in Fieller, 1954). A bootstrap's percentiles would
be far too narrow with three seeds.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import stdtrit

from isoflop.studies.statistics import ALPHA

Curve = Mapping[float, Mapping[int, float]]  # by budget, each seed's score

FINENESS = 512  # points from one budget to the next
UNKNOWN = 1e9  # the margin beside a budget with one seed


@dataclass(frozen=True)
class Place:
    """FLOPs with their 95% interval. 0 stands for the smallest budget or less, and infinity for beyond the largest."""

    flops: float
    low: float
    high: float


@dataclass(frozen=True)
class Crossing:
    place: Place
    rising: bool  # whether the first curve is ahead afterwards
    shown: bool  # whether each curve is shown to be ahead on its side


@dataclass(frozen=True)
class Gap:
    budgets: list[float]  # those at which both curves have a score
    logs: np.ndarray  # [points], of FLOPs
    mean: np.ndarray  # [points], the first curve less the second
    margin: np.ndarray  # [points], half the width of the 95% interval

    @property
    def has_interval(self) -> bool:
        return bool(self.margin.min() < UNKNOWN)

    def closes(self) -> Place:
        """Where the first curve first reaches the second."""
        return Place(*(self._first_zero(self.mean + side * self.margin) for side in (0, 1, -1)))

    def crossings(self) -> list[Crossing]:
        """Each with the stretch around it in which neither curve is shown to be ahead."""
        signs, found = np.sign(self.mean), []
        clear = np.flatnonzero(abs(self.mean) > self.margin)
        for start, end in pairwise(index for index in range(0, len(signs), FINENESS) if signs[index]):
            if signs[start] != signs[end]:
                flops = self._first_zero(np.where(self.logs < self.logs[start], -1, signs[end] * self.mean))
                left, right = np.split(clear, [np.searchsorted(self.logs[clear], math.log(flops))])
                low = math.exp(self.logs[left[-1]]) if left.size else 0
                high = math.exp(self.logs[right[0]]) if right.size else math.inf
                shown = [*signs[left[-1:]], *signs[right[:1]]] == [signs[start], signs[end]]
                found.append(Crossing(Place(flops, low, high), bool(signs[end] > 0), shown))
        return found

    def _first_zero(self, values: np.ndarray) -> float:
        index = int(np.argmax(values >= 0))
        if index == 0:
            return 0.0 if values[0] >= 0 else math.inf
        return math.exp(np.interp(0, values[index - 1 : index + 1], self.logs[index - 1 : index + 1]))


def gap(first: Curve, second: Curve) -> Gap | None:
    """None unless they have a score at the same budget."""
    budgets = sorted(budget for budget in first if first[budget] and second.get(budget))
    if not budgets:
        return None
    seeds = sorted({seed for curve in (first, second) for budget in budgets for seed in curve[budget]})
    table = [[[curve[budget].get(seed, np.nan) for seed in seeds] for budget in budgets] for curve in (first, second)]
    scores, present = np.nan_to_num(table), np.isfinite(table)  # [2, budgets, seeds]
    sums, counts = scores.sum(-1, keepdims=True), present.sum(-1, keepdims=True)
    # A tie must not become a lead through the order of a sum.
    means = np.subtract(*(sums / counts))[:, 0].round(12)
    resampled = np.subtract(*((sums - scores) / np.maximum(counts - present, 1)))  # [budgets, seeds]

    steps = np.arange((len(budgets) - 1) * FINENESS + 1) / FINENESS

    def joined(values: np.ndarray) -> np.ndarray:
        return np.interp(steps, range(len(budgets)), values)

    error = np.sqrt((len(seeds) - 1) * np.var([joined(each) for each in resampled.T], axis=0))
    fewest = counts.min(0)[:, 0]
    factors = stdtrit(np.maximum(fewest - 1, 1), 1 - ALPHA / 2)
    beside = np.array([np.floor(steps), np.ceil(steps)], int)  # of two budgets, the one with fewer seeds decides
    margin = np.where(fewest[beside].min(0) > 1, factors[beside].max(0) * error, UNKNOWN)
    return Gap(budgets, joined(np.log(budgets)), joined(means), margin)
