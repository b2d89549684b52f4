import csv
import json
import sys

import pytest

import isoflop
from isoflop.studies.launchers.launch import Draft, Jobs, Launch

STUDY = """
import sys
from pathlib import Path

sys.path.insert(0, ".")

from isoflop import arm, study
from launched_objective import Parity


def get_config(broken=False):
    config = study(model="modern-micro", corpus=Path(__file__).parent / "corpus.txt", tasks="tasks/tags")
    config.steps, config.seeds, config.precision, config.log_every, config.validations = 60, [0], "float32", 2, 1
    config.arms = {"mine": arm(Parity())} | ({"broken": arm(Parity(broken=True))} if broken else {})
    config.finetune = {"batch": 8, "length": 16, "steps": 10}
    return config
"""

OBJECTIVE = """
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn

from isoflop.models.backbones import Encoder
from isoflop.objectives.base import Objective, Output, cross_entropy


@dataclass(frozen=True)
class Parity(Objective):
    broken: bool = False

    def examples(self, length):
        if os.path.exists(os.environ.get("SLOW_WHILE", "")):
            time.sleep(1.5)
        return super().examples(length)

    def starting_parameters(self, random, model, load):
        if self.broken:
            raise RuntimeError("this arm cannot start")
        names = ("CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_MEM_FRACTION")
        print("training with", json.dumps([os.environ.get(name) for name in names]))
        return random

    def prepare(self, batch, special, noise):
        return batch, {"parity": batch["content"]}

    def forward(self, model, batch, noise):
        from launched_numbers.small import CLASSES

        hidden = Encoder(model, name="backbone")(batch["tokens"], batch["mask"], noise=noise)
        return Output({"parity": cross_entropy(nn.Dense(CLASSES)(hidden), batch["tokens"] % CLASSES)})
"""


def write_project(folder, toy):
    (folder / "launched_numbers").mkdir(parents=True)
    (folder / "launched_numbers/small.py").write_text("CLASSES = 3\n")
    (folder / "launched_objective.py").write_text(OBJECTIVE)
    (folder / "mine.py").write_text(STUDY)
    (folder / "corpus.txt").write_bytes((toy / "corpus.txt").read_bytes())
    (folder / "tasks").symlink_to(toy / "tasks")
    return folder


@pytest.fixture
def project(toy, tmp_path, monkeypatch):
    """The working directory: a study with its data, and its own objective in modules beside it."""
    monkeypatch.chdir(write_project(tmp_path / 'it\'s a "project" $HOME', toy))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    return tmp_path / 'it\'s a "project" $HOME'


@pytest.fixture(scope="session")
def shape(tiny):
    return {key: value for key, value in tiny.items() if key != "devices"}


def outcome(out):
    """Every run's last metrics by its folder, whose name holds its hash, and the reported scores."""
    runs = {str(path.parent.relative_to(out)): json.loads(path.read_text()) for path in out.rglob("result.json")}
    values = {(folder, name): value for folder, run in runs.items() for name, value in run["metrics"].items()}
    with (out / "report/results.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["value"]]
    return values | {(row["arm"], row["task"], row["metric"]): float(row["value"]) for row in rows}


@pytest.fixture(scope="session")
def assert_as_plain(toy, tiny, tmp_path_factory):
    """Compares a launched study with the same one run in this process."""
    folder = write_project(tmp_path_factory.mktemp("plain"), toy)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        isoflop.run("mine.py", "out", tiny)
    expected = outcome(folder / "out")
    assert {("mine", "tags", "accuracy"), ("control", "tags", "accuracy")} < expected.keys()

    def check(out):
        found = outcome(out)
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
        print("largest difference:", max(abs(found[key] - expected[key]) for key in expected))

    return check


@pytest.fixture
def draft(tmp_path):
    """A launch with no study behind it, for tests that put a stand-in in the place of its jobs."""

    def build(jobs=3, out=tmp_path / "out", name="first"):
        stages = [
            Jobs("prepare", [0], False, False),
            Jobs("pretrain", list(range(jobs)), True, False),
            Jobs("finetune", list(range(jobs)), False, True),
            Jobs("report", [0], False, False),
        ]
        launch = Launch("mine.py", str(out), str(tmp_path), {}, None, None, None, "", stages)
        (tmp_path / name).mkdir(exist_ok=True)
        launch.write(tmp_path / name)
        return Draft(launch, out / "launches" / name, tmp_path / name)

    return build
