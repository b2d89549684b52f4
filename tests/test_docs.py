"""The manual's examples."""

import json
import re
import shutil
from pathlib import Path

import pytest
from rich.console import Console

import isoflop
from isoflop.cli.main import main
from isoflop.studies.manifest import format_flops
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
    (tmp_path / "study.py").write_text(example("studies.md", 2))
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
def test_the_gpu_ladder_costs_what_the_manual_says(uncompiled, capsys):
    page = (DOCS / "paper.md").read_text()
    command = re.search(r"^isoflop plan mlm_vs_electra size=gpu(.*\\\n)*.*", page, re.MULTILINE)[0]
    main([word for word in command.split()[1:] if word not in ("\\", "--corpus", "corpus/")] + ["--json"])
    planned = json.loads(capsys.readouterr().out)
    assert planned["tasks"] == ["cola", "sst2", "mrpc", "stsb", "rte"]
    assert f"{planned['pretraining_runs']} pre-training runs and {format_flops(planned['total_flops'])} FLOPs" in page
