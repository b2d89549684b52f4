"""Multipliers and crossings, on scores whose true curves are known."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from isoflop.studies.gaps import gap
from isoflop.studies.report.multipliers import crossing_table, multiplier_table
from isoflop.studies.results import read_results

BUDGETS = (1e13, 4e13, 1.6e14)


def line(multiplier, slope=0.03):
    """A score that `multiplier` times less compute reaches."""
    return lambda budget: 0.7 + slope * math.log(multiplier * budget / 1e13)


def noisy(truth, generator, seeds, shared=0.0):
    """A seed moves all its budgets alike, as a shared trunk does, and each a little more."""
    trunks = shared + generator.normal(0, 0.006, seeds)
    return {budget: dict(enumerate(truth(budget) + trunks + generator.normal(0, 0.003, seeds))) for budget in BUDGETS}


def tables(synthetic_study, curves, without=(), seeds=3, spread=0.0):
    def score(arm, budget, seed, *_):
        return curves[arm](budget) + spread * (seed - 1) * (arm != "mlm") if budget else 0.5

    study = synthetic_study(score, arms=list(curves), budgets=BUDGETS, seeds=seeds)
    for folder in (folder for pattern in without for folder in study.glob(pattern)):
        shutil.rmtree(folder)
    results = read_results(study)
    return [row[3:] for row in multiplier_table(results).rows], [row[1:] for row in crossing_table(results).rows]


def test_parallel_lines_give_their_multiplier_and_nothing_beyond_the_ladder(synthetic_study):
    multipliers, crossings = tables(synthetic_study, {"mlm": line(1), "fast": line(2), "slow": line(1 / 3)})
    assert [row[:3] for row in multipliers] == [
        ["≤ 1e13", "≥ 1×", "≥ 1"], ["2e13", "2×", "2"], ["8e13", "2×", "2"],
        ["3e13", "0.333×", "0.333"], ["1.2e14", "0.333×", "0.333"], ["> 1.6e14", "< 1×", "< 1"],
    ]  # fmt: skip
    assert [row[-1] for row in crossings] == ["none from 1e13 to 1.6e14"] * 3


def test_the_interval_is_the_t_interval_over_the_slope(synthetic_study):
    multipliers, _ = tables(synthetic_study, {"mlm": line(1), "rtd": line(2)}, spread=0.004)
    factor = math.exp(stats.t.ppf(0.975, 2) * 0.004 / math.sqrt(3) / 0.03)
    assert multipliers[1][2] == f"{2 / factor:.3g} to {2 * factor:.3g}"


def test_hours_have_their_own_multiplier(synthetic_study, edit_json):
    study = synthetic_study(lambda arm, budget, *_: budget and line(1 + (arm == "rtd"))(budget), budgets=BUDGETS)
    for run in study.glob("[12]-*"):
        arm, rung, _ = map(int, run.name.split("-"))
        edit_json(run / "result.json", device_hours=4**rung * (1, 1.6)[arm - 1])
    assert [row[6] for row in multiplier_table(read_results(study)).rows] == ["–", "1.25×", "1.25×"]


@pytest.mark.parametrize(("spread", "finding"), [(0.002, "rtd overtakes"), (0.02, "rtd overtakes: not shown")])
def test_lines_cross_where_they_should(synthetic_study, spread, finding):
    # 0.03 x = 0.06 (x - ln 2) at x = ln 4, which is a budget of the ladder.
    _, [(place, interval, found)] = tables(synthetic_study, {"mlm": line(1), "rtd": line(0.5, 0.06)}, spread=spread)
    assert (place, found) == ("4e13", finding)
    if "not" in finding:
        assert interval == "≤ 1e13 to > 1.6e14"
    else:
        factor = math.exp(stats.t.ppf(0.975, 2) * spread / math.sqrt(3) / 0.03)
        assert list(map(float, interval.split(" to "))) == pytest.approx([4e13 / factor, 4e13 * factor], rel=0.005)


def test_curves_that_fall(synthetic_study):
    curves = {"mlm": (0.7, 0.75, 0.72), "rtd": (0.6, 0.8, 0.7)}
    multipliers, crossings = tables(
        synthetic_study, {arm: dict(zip(BUDGETS, scores, strict=True)).get for arm, scores in curves.items()}
    )
    assert [(row[0], row[-1]) for row in multipliers] == [("2e13", ""), ("2.83e13", "dips"), ("–", "no gain")]
    assert [(row[0], row[-1]) for row in crossings] == [("2.52e13", "rtd overtakes"), ("1.08e14", "mlm overtakes")]


def test_a_baseline_under_its_control_gives_no_multiplier(synthetic_study):
    multipliers, _ = tables(synthetic_study, {"mlm": line(1e-5), "rtd": line(1)})
    assert [(row[1], row[-1]) for row in multipliers] == [("–", "no gain")] * 3


def test_one_seed_has_no_interval(synthetic_study):
    multipliers, crossings = tables(synthetic_study, {"mlm": line(1), "rtd": line(0.6, 0.06)}, seeds=1)
    assert {(row[2], row[-1]) for row in multipliers} == {("–", "weak")}
    assert crossings == [["2.78e13", "–", "rtd overtakes: not shown"]]


@pytest.mark.parametrize(
    ("without", "expected"),
    [
        (["2-1-*"], ["≥ 1×", "2×", "2×"]),
        (["2-2-*", "2-0-0"], ["≥ 1×", "2×", "< 4×"]),
        (["1-2-*", "1-1-[01]"], ["≥ 1×", "2×"]),
        (["2-*"], ["–"] * 3),
    ],
)
def test_missing_cells(synthetic_study, without, expected):
    multipliers, _ = tables(synthetic_study, {"mlm": line(1), "rtd": line(2)}, without)
    assert [row[1] for row in multipliers] == expected
    assert "partial" in multipliers[-1][-1]


@pytest.mark.parametrize(
    ("kept", "expected"), [(BUDGETS[:2], ["≥ 1×", "2×", "< 4×"]), (BUDGETS[:1], ["≥ 1×", "< 4×", "< 16×"])]
)
def test_an_arm_may_lack_budgets_of_the_baseline(synthetic_study, kept, expected):
    study = synthetic_study(lambda arm, budget, *_: budget and line(1 + (arm == "rtd"))(budget), budgets=BUDGETS)
    results = read_results(study)
    groups = tuple(group for group in results.groups if group.arm != "rtd" or group.budget in kept)
    rows = multiplier_table(replace(results, groups=groups)).rows
    assert [(row[0], row[4]) for row in rows] == [("rtd", each) for each in expected]


def test_an_arm_never_crosses_or_beats_its_copy():
    curve = noisy(line(1), np.random.default_rng(0), 5)
    assert gap(curve, curve).crossings() == []
    assert gap(curve, dict.fromkeys(curve, curve[4e13])).closes().flops == pytest.approx(4e13)


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "missing"), [(2, False), (3, False), (8, False), (4, True)])
def test_the_intervals_cover_the_truth(seeds, missing):
    generator, covered = np.random.default_rng(seeds), []
    for _ in range(2000):
        shared = generator.normal(0, 0.01, seeds)  # arms with one seed read the same data
        baseline, arm, steep = (noisy(each, generator, seeds, shared) for each in (line(1), line(2), line(0.6, 0.06)))
        if missing:
            del arm[1e13][0], steep[4e13][1]
        needs = gap(arm, dict.fromkeys(arm, baseline[4e13])).closes()
        crosses = any(it.place.low <= 1e13 / 0.36 <= it.place.high for it in gap(steep, baseline).crossings())
        covered.append((needs.low <= 2e13 <= needs.high, crosses))
    print(f"{seeds} seeds, coverage of multipliers and crossings: {np.mean(covered, axis=0)}")
    assert all(0.93 < share < 0.99 for share in np.mean(covered, axis=0))
