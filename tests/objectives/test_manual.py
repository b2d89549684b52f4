"""docs/objectives.md is complete, and its examples run."""

import dataclasses
import json
import random
import re
from pathlib import Path

import pytest

from isoflop.errors import UserError
from isoflop.models.config import ModelConfig
from isoflop.objectives.catalog import OBJECTIVES
from isoflop.studies.planning import plan
from isoflop.studies.running import run

PAGE = (Path(__file__).parents[2] / "docs" / "objectives.md").read_text()
NEW_OBJECTIVE, NEW_MODEL = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SMALL = {"model.width": 24, "optimizer.kind": "adamw", "batch": 8, "length": 16, "seeds": [0], "tasks": []}


@pytest.fixture
def write_study(tmp_path, monkeypatch):
    """Saves an example beside the folder `corpus/` that it names."""
    generator = random.Random(0)
    sentences = ["the cat sat on a mat .", "a dog ran to the park .", "birds sing in every tree ."]
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()
    Path("corpus/text.txt").write_text("\n".join(" ".join(generator.choices(sentences, k=8)) for _ in range(300)))

    def write(example):
        assert len(example.splitlines()) < 40
        Path("mine.py").write_text(example)
        return "mine.py"

    return write


def logged(arm):
    (path,) = Path("out/runs").glob(f"{arm}-*/metrics.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_objective_and_setting_is_named():
    settings = {field.name for kind in (*OBJECTIVES.values(), ModelConfig) for field in dataclasses.fields(kind)}
    assert [name for name in {*OBJECTIVES, *settings} - {"kernels"} if f"`{name}`" not in PAGE] == []


def test_the_new_objective_is_priced_and_learns(write_study):
    run(write_study(NEW_OBJECTIVE), "out", {**SMALL, "model.layers": 1, "budgets": [1e9]})
    rows = [row for row in logged("random") if "detection_loss" in row]
    assert rows[-1]["flops"] == pytest.approx(1e9, rel=0.01)
    assert rows[-1]["detection_loss"] < rows[0]["detection_loss"]
    assert "recall" in rows[-1]


def test_the_new_models_are_priced_as_the_page_says(write_study):
    plain, local, shared = plan(write_study(NEW_MODEL), {"tasks": []}).runs
    assert (local.parameters, local.steps) == (plain.parameters, plain.steps)
    assert shared.parameters < plain.parameters
    assert shared.steps < plain.steps


@pytest.mark.slow
def test_the_new_models_learn(write_study):
    run(write_study(NEW_MODEL), "out", {**SMALL, "budgets": [4e9]})
    for arm in ("plain", "local", "shared"):
        losses = [row["mlm_loss"] for row in logged(arm) if "mlm_loss" in row]
        assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (', {"detection": batch["mask"]}', "", "prepare must return the batch and a dict"),
        ("return Output(", "return dict(", "must return an Output, not dict"),
        ('losses={"detection"', 'losses={"extra": logits, "detection"', r"losses for \['detection', 'extra'\]"),
        ("metrics={", 'scales={"detect": 2}, metrics={', r"scales for \['detect'\]"),
        ("(logits, replaced)}", "(logits, replaced).mean()}", r"shape \(\), but its weights have \(8, 16\)"),
        ("share(logits > 0, among=replaced)", "replaced.mean()", "'recall' must be a pair"),
    ],
)
def test_a_slip_in_the_new_objective_is_named(write_study, right, wrong, message):
    slipped = NEW_OBJECTIVE.replace(right, wrong).replace('"mlm": arm("mlm"), ', "")
    with pytest.raises(UserError, match=message):
        plan(write_study(slipped), {**SMALL, "model.layers": 1})
