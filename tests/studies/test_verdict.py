import shutil

import pytest
from scipy import stats

from isoflop.studies.report.comparisons import between_arms, verdict
from isoflop.studies.results import read_results

CONTROL = {"control": [0.60, 0.61, 0.59]}


@pytest.mark.parametrize("arms", [("mlm", "rtd"), ("rtd", "mlm")])
def test_a_shown_difference(synthetic_study, arms):
    # Differences of 5, 6 and 4 points: 5 ± 4.303 / √3.
    assert verdict(read_results(synthetic_study(arms=arms))) == (
        "At 1e13 FLOPs, mlm beats rtd (+5.0 points, 95% interval +2.5 to +7.5, 3 seeds)."
    )


def test_an_interval_that_holds_zero(synthetic_study):
    study = synthetic_study(CONTROL | {"mlm": [0.7, 0.8, 0.7], "rtd": [0.7, 0.7, 0.72]})
    assert "no difference was shown between mlm and rtd" in verdict(read_results(study))


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"seeds": 1}, "No verdict: one seed"),
        ({"tasks": ()}, "No verdict: the study has no tasks"),
        ({"arms": ()}, "No verdict: the study has nothing to compare"),
        ({"arms": ["mlm"]}, "mlm beats the control"),
    ],
)
def test_small_studies(synthetic_study, shape, words):
    assert words in verdict(read_results(synthetic_study(**shape)))


def test_holm_withholds_a_difference_that_would_pass_alone(synthetic_study):
    table = CONTROL | {"mlm": [0.73, 0.75, 0.77], "rtd": [0.7, 0.7, 0.7]}
    alone = stats.ttest_rel(table["mlm"], table["rtd"]).pvalue
    assert 0.025 < alone < 0.05
    study = synthetic_study(table, budgets=(1e13, 4e13))
    for seed in range(3):
        shutil.rmtree(study / f"2-1-{seed}")  # a comparison still to come counts too
    results = read_results(study)
    assert [pair.adjusted_p for pair in between_arms(results)] == [pytest.approx(2 * alone), None]
    assert all(words in verdict(results) for words in ("no difference was shown", "Holm", "6 runs had not finished"))


def test_a_reversal_between_budgets_is_told(synthetic_study):
    def score(arm, budget, seed, *_):
        return 0.7 + (0.1 + seed / 1000) * (arm == ("mlm" if budget < 1e15 else "rtd"))

    sentence = verdict(read_results(synthetic_study(score, budgets=(1e13, 1e14, 1e15))))
    assert sentence.startswith("At 1e15 FLOPs, rtd beats mlm (")
    assert "; at 1e13 and 1e14 FLOPs, mlm beats rtd (at 1e14, " in sentence


def test_many_arms(synthetic_study):
    table = CONTROL | {"a": [0.7, 0.701, 0.702], "b": [0.8, 0.8, 0.8], "c": [0.7, 0.9, 0.8]}
    assert verdict(read_results(synthetic_study(table, arms="abc"))) == (
        "At 1e13 FLOPs, b beats a, but no difference was shown between it and c."
    )
