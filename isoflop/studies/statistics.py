"""t intervals, paired differences, pooled spread and Holm's correction, on plain numbers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev, variance

from scipy.special import stdtr, stdtrit  # Student's t and its inverse, without the slow import of scipy.stats

ALPHA = 0.05


@dataclass(frozen=True)
class Estimate:
    """The mean of independent values. One value has no spread, so the rest is then None."""

    n: int
    mean: float
    deviation: float | None = None  # the sample standard deviation
    margin: float | None = None  # half the width of the 95% t interval
    p_value: float | None = None  # two-sided, against a true mean of zero


def estimate(values: Iterable[float]) -> Estimate | None:
    """mean ± t(0.975, n - 1) × s / √n, or None of no values."""
    sample = list(values)
    n = len(sample)
    if n < 2:
        return Estimate(1, sample[0]) if sample else None
    mean, deviation = fmean(sample), stdev(sample)
    # The floor keeps ties, and differences that are only rounding, from dividing by zero or passing as effects.
    error = max(deviation / math.sqrt(n), 1e-12)
    margin = stdtrit(n - 1, 1 - ALPHA / 2) * error
    return Estimate(n, mean, deviation, float(margin), float(2 * stdtr(n - 1, -abs(mean) / error)))


def paired_difference(first: Mapping[int, float], second: Mapping[int, float]) -> Estimate | None:
    """first - second, over the seeds that both have."""
    return estimate(first[seed] - second[seed] for seed in first if seed in second)


def pooled_deviation(samples: Iterable[Sequence[float]]) -> float | None:
    """The standard deviation within samples, each about its own mean, weighted by degrees of freedom."""
    spread = [sample for sample in samples if len(sample) > 1]
    if not spread:
        return None
    return math.sqrt(fmean([variance(sample) for sample in spread], [len(sample) - 1 for sample in spread]))


def holm(p_values: Sequence[float]) -> list[float]:
    """Step-down adjusted p-values, in the order given (Holm, 1979)."""
    adjusted, highest = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(highest, 1.0)
    return adjusted
