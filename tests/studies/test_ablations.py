"""The report of a sweep, from scores that no training made."""

import csv
import shutil
import subprocess
from dataclasses import replace

import pytest
from scipy import stats

from isoflop.studies.manifest import describe, read_manifest, write_manifest
from isoflop.studies.report import report
from isoflop.studies.report.ablations import ablation_tables
from isoflop.studies.report.comparisons import between_arms, verdict
from isoflop.studies.report.content import build_document
from isoflop.studies.results import read_results

AWKWARD = "=1+1 <b> | $\\x$ 5% #{~^}"


@pytest.fixture
def swept_study(synthetic_study):
    """`variants` are (arm, swept values), and `score(arm, *values, seed)` gives their scores."""

    def build(variants, score, **shape):
        def by_index(index, budget, seed, *_):
            return score(variants[index][0], *variants[index][1].values(), seed) if budget else 0.5 + seed / 100

        def named(cell):
            arm, swept = variants[cell.arm] if cell.budget else (cell.arm, {})
            return replace(cell, arm=arm, swept=swept, qualifier=describe(swept))

        study = synthetic_study(by_index, arms=range(len(variants)), **shape)
        manifest = read_manifest(study)
        write_manifest(study, replace(manifest, cells=tuple(map(named, manifest.cells))))
        return study

    return build


def test_differences_are_paired_with_the_first_value_at_the_same_other_settings(swept_study):
    def score(arm, rate, batch, seed):
        return 0.6 + rate / 10 + batch / 1000 + seed / 50 + rate * seed**2 / 200

    grid = [("mlm", {"rate": rate, "batch": batch}) for rate in (1, 2) for batch in (8, 16, 32)]
    results = read_results(swept_study(grid, score))
    rates, batches = ablation_tables(results).values()
    test = stats.ttest_rel(*([score("mlm", rate, 16, seed) for seed in range(3)] for rate in (2, 1)))
    low, high = test.confidence_interval()
    assert [row[:3] for row in rates.rows[2:4]] == [["mlm (batch=16)", "1e13", rate] for rate in "12"]
    # Of the seven comparisons, the four between batches have lower p-values.
    assert rates.rows[3][-3:-1] == [f"{50 * (low + high):+.1f} ± {50 * (high - low):.1f}", f"{3 * test.pvalue:.3f}"]
    assert [row[-3] for row in batches.rows] == 2 * ["", "+0.8 ± 0.0", "+2.4 ± 0.0"]


def test_arms_meet_only_at_the_same_point_and_a_reversal_is_told(swept_study):
    grid = [(arm, {"rate": rate}) for arm in ("mlm", "rtd") for rate in (1, 2, 3)]
    results = read_results(swept_study(grid, lambda arm, rate, seed: 0.7 + 0.1 * ((arm == "rtd") == (rate > 1))))
    assert len(between_arms(results)) == 3
    assert verdict(results) == (
        "At 1e13 FLOPs, rtd beats mlm at 2 of 3 sweep points and mlm beats rtd at 1 of 3 sweep points."
    )


def test_settings_that_change_together_are_one_series(swept_study):
    shapes = [("mlm", {"model.layers": layers, "model.width": 32 * layers}) for layers in (1, 2, 4)]
    table = ablation_tables(read_results(swept_study(shapes, lambda *_: 0.7)))["ablation-model.layers"]
    assert [row[:4] for row in table.rows] == [["mlm", "1e13", str(n), str(32 * n)] for n in (1, 2, 4)]


def test_the_best_size_is_marked_at_each_budget_and_an_edge_is_told(swept_study, edit_json):
    shapes = [("mlm", {"model.width": 32 * layers, "model.layers": layers}) for layers in (4, 1, 2)]
    study = swept_study(shapes, lambda _, width, layers, seed: 0.7 - abs(layers - 2) / 50, budgets=(1e13, 4e13))
    assert "edge" not in verdict(read_results(study))
    for seed in range(3):
        edit_json(study / f"1-1-{seed}/0-0/result.json", metrics={"accuracy": 0.8})
    document = build_document(read_results(study), {})
    (table,) = (table for table in document.sections if table.title.startswith("Ablation"))
    assert [(row[1], row[2], row[-1]) for row in table.rows if row[-1]] == [
        ("1e13", "64", "best"), ("4e13", "128", "best: edge")
    ]  # fmt: skip
    assert document.verdict.endswith("; the best size at 4e13 FLOPs lies at the sweep's edge.")


def test_presets_are_ordered_by_what_a_token_costs(swept_study, edit_json):
    study = swept_study([("mlm", {"model": name}) for name in "abc"], lambda _, name, seed: 0.7 + (name == "a") / 10)
    for tokens, note in [((200, 100, 300), "best"), ((100, 200, 300), "best: edge")]:
        for index, count in enumerate(tokens, 1):
            edit_json(study / f"{index}-0-0/result.json", tokens=count)
        assert [row[-1] for row in ablation_tables(read_results(study))["ablation-model"].rows] == [note, "", ""]
    for seed in range(3):  # as while they are pre-trained again for their weights
        (study / f"1-0-{seed}/result.json").unlink()
    assert [row[-1] for row in ablation_tables(read_results(study))["ablation-model"].rows] == ["best", "", ""]


def test_values_stay_text_and_old_ablations_are_removed(swept_study, tmp_path):
    study = swept_study([("mlm", {"corpus": name}) for name in (AWKWARD, "b")], lambda *key: 0.7 + key[2] / 10)
    (study / "report").mkdir()
    (study / "report/ablation-batch.png").touch()
    folder = report(study).folder
    assert sorted(path.name for path in folder.glob("abl*")) == [f"ablation-corpus.{k}" for k in ("pdf", "png", "tex")]
    assert "<b>" not in (folder / "report.html").read_text()
    rows = csv.DictReader((folder / "results.csv").read_text().splitlines())
    assert {row["corpus"] for row in rows} == {"", f"'{AWKWARD}", "b"}
    if shutil.which("pdflatex"):
        paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{ablation-corpus}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", paper], cwd=folder, check=True, stdin=subprocess.DEVNULL)


@pytest.mark.slow
def test_a_thousand_runs_are_reported(swept_study):
    grid = [(arm, {"rate": 2**rate, "batch": batch}) for arm in "ab" for rate in range(5) for batch in range(1, 6)]
    shape = {"budgets": (1e13, 2e13, 4e13, 8e13), "seeds": 5, "tasks": "wxyz"}
    study = swept_study(grid, lambda arm, rate, batch, seed: 0.6 + rate / 100 + seed * batch / 1000, **shape)
    folder = report(study).folder
    assert len((folder / "results.csv").read_text().splitlines()) == 1 + 1005 * 4 * 2
