"""The bundles in docs/results/, which are also stored data that every release must open."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import isoflop
from isoflop.settings import to_record
from isoflop.training.recipes import pretrain_config

RESULTS = Path(__file__).parents[2] / "docs/results"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.parent.name for path in RESULTS.glob("*/bundle.json")))
def test_a_bundle_rebuilds_its_published_tables(name, tmp_path):
    shutil.copytree(RESULTS / name, tmp_path / name, ignore=shutil.ignore_patterns("report"))
    report = isoflop.report(tmp_path / name)
    assert report.complete
    for file in ("results.csv", "table.tex"):
        assert (report.folder / file).read_text() == (RESULTS / name / "report" / file).read_text()


@pytest.mark.parametrize("objective", ["mlm", "rtd"])
def test_the_default_recipe_is_the_searchs_best_trial(objective):
    rows = csv.DictReader((RESULTS / "recipe_search/report/results.csv").read_text().splitlines())
    scores = {row["arm"]: float(row["value"]) for row in rows if row["arm"][:3] == objective and row["main"] == "True"}
    runs = map(json.loads, (RESULTS / "recipe_search/runs.jsonl").read_text().splitlines())
    best = next(run["config"] for run in runs if Path(run["folder"]).name.startswith(max(scores, key=scores.get)))
    default = pretrain_config("modern-nano", objective)
    assert len(scores) == 30
    assert (default.batch, default.length) == (best["batch"], best["length"])
    assert to_record(default.optimizer) == best["optimizer"]
    assert to_record(default.objective).items() <= best["objective"].items()
