import math

import numpy as np
import pytest
from scipy import stats

from isoflop.studies.statistics import estimate, holm, paired_difference, pooled_deviation


def test_two_values_give_the_cauchy_interval():
    # With one degree of freedom, Student's t is Cauchy's distribution.
    result = estimate([1.0, 3.0])
    assert (result.n, result.mean) == (2, 2)
    assert result.margin == pytest.approx(math.tan(math.pi * 0.475))
    assert result.p_value == pytest.approx(1 - 2 * math.atan(2) / math.pi)


def test_one_value_has_no_interval_and_none_has_no_mean():
    result = estimate([0.5])
    assert (result.mean, result.deviation, result.margin, result.p_value) == (0.5, None, None, None)
    assert estimate([]) is None


def test_ties_and_rounding_are_not_effects():
    assert estimate([0.0, 0.0]).p_value == 1
    assert estimate([0.1 + 0.2 - 0.3] * 3).p_value > 0.99
    assert estimate([0.1, 0.1, 0.1]).p_value < 1e-9


@pytest.mark.parametrize("seed", range(10))
def test_paired_difference_is_scipys_paired_test_on_the_shared_seeds(seed):
    random = np.random.default_rng(seed)
    first, second = random.uniform(size=(2, random.integers(2, 12)))
    truth = stats.ttest_rel(first, second)
    result = paired_difference({**dict(enumerate(first)), 98: 5.0}, {99: 7.0, **dict(reversed([*enumerate(second)]))})
    assert result.p_value == pytest.approx(truth.pvalue)
    assert (result.mean - result.margin, result.mean + result.margin) == pytest.approx(truth.confidence_interval())


def test_intervals_cover_the_true_mean_95_times_in_100():
    results = map(estimate, np.random.default_rng(0).normal(size=(3000, 3)).tolist())
    assert np.mean([abs(result.mean) <= result.margin for result in results]) == pytest.approx(0.95, abs=0.012)


def test_pooled_deviation_weights_by_degrees_of_freedom():
    assert pooled_deviation([[0, 2], [10, 13, 16], [99]]) == pytest.approx(math.sqrt((2 + 18) / 3))
    assert pooled_deviation([[1], [2]]) is None


def test_holm_on_a_worked_example():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.9, 0.8]) == [1, 1]
    assert holm([]) == []


@pytest.mark.parametrize("seed", range(10))
def test_holm_rejects_what_the_step_down_procedure_rejects(seed):
    p_values = (np.random.default_rng(seed).uniform(size=8) ** 5).tolist()
    remaining = sorted(p_values)
    while remaining and remaining[0] < 0.05 / len(remaining):
        remaining.pop(0)
    assert [adjusted < 0.05 for adjusted in holm(p_values)] == [value not in remaining for value in p_values]
