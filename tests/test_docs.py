"""The manual's examples, and the shipped studies."""

import re
import shutil
from pathlib import Path

import pytest
from rich.console import Console

import isoflop
from isoflop.training.memory import Memory

DOCS = Path(__file__).parents[1] / "docs"


def example(page, index=0):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[index]


@pytest.fixture
def uncompiled(monkeypatch):
    """Compiling a full-sized step for its memory takes a minute, and other tests cover it."""
    monkeypatch.setattr("isoflop.studies.planning.plan_memory", lambda *_: Memory(0, 0, 1, 1, 1))


def test_the_study_example_is_planned(tmp_path, uncompiled, capsys):
    (tmp_path / "study.py").write_text(example("studies.md"))
    planned = isoflop.plan(tmp_path / "study.py")
    assert [(run.arm, run.budget) for run in planned.runs] == [
        (arm, budget) for budget in (1e16, 4e16) for arm in ("mlm", "mlm-30", "rtd")
    ]
    assert all(0.99 * run.budget < run.flops <= run.budget for run in planned.runs)
    assert planned.differences["objective.mask_rate"] == {"mlm": 0.15, "mlm-30": 0.3, "rtd": 0.15}
    Console(width=80).print(planned)
    assert re.search(r"objective.mask_rate +0.15 +0.3 +0.15", capsys.readouterr().out)


def test_the_sweep_example_is_planned(tmp_path, uncompiled):
    (tmp_path / "study.py").write_text(example("studies.md", 1))
    planned = isoflop.plan(tmp_path / "study.py")
    assert (len(planned.runs), planned.trials, planned.pretraining_runs) == (12, 18, 12 * 3 + 6 * 2)


@pytest.mark.slow
def test_the_python_example_runs(toy, tmp_path, monkeypatch, capsys):
    shutil.copytree(toy / "tasks", tmp_path / "tasks")
    (tmp_path / "corpus").mkdir()
    shutil.copy(toy / "corpus.txt", tmp_path / "corpus")
    monkeypatch.chdir(tmp_path)
    exec(example("python.md"), {})
    assert re.search(r"\[\[Candidate\(token='(film|book|play|song|tale)'", capsys.readouterr().out)
    assert (tmp_path / "exported/model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "overrides"),
    [
        ("quickstart", {}),
        ("tweets", {}),
        ("architectures", {}),
        ("mlm_vs_electra", {}),
        ("mlm_vs_electra", {"size": "gpu"}),
        *(pytest.param("mlm_vs_electra", {"size": size}, marks=pytest.mark.hub) for size in ("small", "base", "large")),
        pytest.param("domain_adaptation", {}, marks=pytest.mark.hub),
    ],
)
def test_every_shipped_study_is_planned(study, overrides, uncompiled):
    runs = isoflop.plan(study, overrides).runs
    assert runs and all(0.99 * run.budget < run.flops <= run.budget for run in runs)
