"""The studies in experiments/."""

import csv
import inspect
import pkgutil
import re
import sys
from dataclasses import replace
from importlib import import_module

import pytest
from rich.console import Console

import isoflop
from isoflop import experiments
from isoflop.models.presets import PRESETS
from isoflop.studies import budgets
from isoflop.studies.sizes import SIZES
from isoflop.training import flops
from isoflop.training.memory import Memory

NAMES = [module.name for module in pkgutil.iter_modules(experiments.__path__)]
SIZED = [name for name in NAMES if "sized(" in inspect.getsource(import_module(f"isoflop.experiments.{name}"))]
NO_HUB = {"tokenizer.source": "none"}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr("isoflop.studies.planning.plan_memory", lambda *_: Memory(0, 0, 1, 1, 1))


@pytest.fixture
def untraced(monkeypatch):
    """A trace takes a second, so a step costs what its backbone roughly does. The paper's count stays exact."""

    def rough(model, objective, optimizer, batch):
        weights = model.layers * model.width * (4 * model.width + 3 * model.feed_forward_width)
        return flops.Price(6.0 * weights * batch["tokens"].size, weights, weights)

    monkeypatch.setattr(flops, "traced_price", rough)
    yield
    flops.step_price.cache_clear()
    budgets._priced.cache_clear()


def test_no_bundled_study_file_hides_a_module():
    assert "model_size" in NAMES and not {"isoflop", *sys.stdlib_module_names} & {*NAMES}


def assert_planned(study, overrides):
    runs = isoflop.plan(study, overrides).runs
    assert runs and all(0.99 * run.budget < run.flops <= run.budget for run in runs)


@pytest.mark.parametrize(
    ("study", "size"),
    [*((study, size) for study in SIZED for size in SIZES), ("architectures", "cpu"), ("architectures", "gpu")],
)
def test_every_size_is_planned(study, size, untraced):
    assert_planned(study, NO_HUB | {"size": size})


@pytest.mark.slow
@pytest.mark.parametrize(
    "study", [pytest.param(name, marks=[pytest.mark.hub] * (name == "domain_adaptation")) for name in NAMES]
)
def test_every_study_is_planned_with_its_real_prices(study):
    assert_planned(study, {})


@pytest.mark.parametrize(
    ("size", "papers"),
    [("small", (1_450_000, 1_000_000)), ("base", (1_000_000, 766_000)), ("large", (464_000, 400_000))],
)
def test_the_papers_steps_are_shown_only_for_its_runs(size, papers, untraced):
    runs = isoflop.plan("mlm_vs_electra", NO_HUB | {"size": size}).runs
    assert tuple(run.papers_steps for run in runs[-2:]) == papers
    # The paper's formula gives 1.29e18 for the ELECTRA-Small that it lists at 1.4e18.
    assert [run.steps for run in runs[-2:]] == pytest.approx(papers, rel=0.09 if size == "small" else 0.01)
    changed = isoflop.plan("mlm_vs_electra", NO_HUB | {"size": size, "model.layers": 6}).runs
    assert not any(run.papers_steps for run in changed)


@pytest.mark.hub
def test_the_plan_shows_both_counts(capsys):
    planned = isoflop.plan("mlm_vs_electra", {"size": "base"})
    in_products = isoflop.plan("mlm_vs_electra", {"size": "base", "convention": "matmul"})
    assert [run.matmul_steps for run in planned.runs] == [run.steps for run in in_products.runs]
    assert [run.matmul_flops for run in planned.runs] == pytest.approx([7.72e19, 6.71e19], rel=0.01)
    Console(width=80).print(planned, in_products)
    assert len(re.findall(r"rtd +6.4e19 +766,000 +763,073 ", capsys.readouterr().out)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("study", "cells"), [("weight_sharing", 3), ("next_sentence", 2), ("model_size", 5)])
def test_a_tiny_run_reaches_its_report(study, cells, toy, tmp_path, monkeypatch):
    shape = {"layers": 1, "width": 16, "heads": 2, "feed_forward_width": 16, "vocabulary_size": 100}
    monkeypatch.setitem(PRESETS, SIZES["cpu"].model, replace(PRESETS[SIZES["cpu"].model], **shape))
    settings = {"budgets": [1e9], "seeds": [0], "tune": "none", "batch": 4, "length": 16, "optimizer.kind": "adamw"}
    settings |= {"finetune.steps": 2, "finetune.length": 16, "devices": 1, "validations": 1}
    report = isoflop.run(study, tmp_path / "out", settings, [toy / "corpus.txt"], [toy / "tasks/tags"])
    rows = csv.DictReader((report.folder / "results.csv").read_text().splitlines())
    scored = [row for row in rows if row["main"] == "True" and row["arm"] != "control" and row["value"]]
    assert report.complete and len(scored) == cells
    page = (report.folder / "report.md").read_text()
    assert "Clark" not in page
    assert bool(re.search(r" best(: edge)? \|", page)) == (study != "next_sentence")
