"""The commands, as a user types them."""

import csv
import json
import subprocess
import sys

import pytest

from isoflop.cli.main import main

STUDY = """
from dataclasses import dataclass

import flax.linen as nn

from isoflop import arm, study
from isoflop.models.backbones import Encoder
from isoflop.objectives.base import Objective, Output, cross_entropy


@dataclass(frozen=True)
class Parity(Objective):
    classes: int = 2

    def prepare(self, batch, special, noise):
        return batch, {"parity": batch["content"]}

    def forward(self, model, batch, noise):
        hidden = Encoder(model, name="backbone")(batch["tokens"], batch["mask"], noise=noise)
        return Output({"parity": cross_entropy(nn.Dense(self.classes)(hidden), batch["tokens"] % self.classes)})


def get_config():
    config = study(model="modern-micro")
    config.budgets = [1.5e9]
    config.seeds = [0, 1]
    config.arms = {"mlm": arm("mlm"), "mine": arm(Parity()), "wild": arm("mlm", {"optimizer.learning_rate": 1e30})}
    config.finetune = {"batch": 8, "length": 16, "tagging.steps": 10}
    return config
"""


@pytest.fixture
def isoflop(capsys):
    def call(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in arguments else printed.out

    return call


@pytest.fixture
def small(tiny):
    return [f"{key}={value}" for key, value in tiny.items()]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_study_with_a_users_own_objective(isoflop, toy, small, tmp_path):
    study, out = tmp_path / "mine.py", tmp_path / "out"
    study.write_text(STUDY)
    arguments = [study, "--corpus", toy / "corpus.txt", "--tasks", toy / "tasks/tags", *small]

    planned = {run["arm"]: run for run in isoflop("plan", *arguments, "--json")["runs"]}
    # Seven 32 x 32 matrices, attention over 16 positions, and the user's own head.
    per_step = 6 * 8 * 16 * (7 * 32 * 32 + 2 * 16 * 32 + 32 * 2)
    assert planned["mine"]["steps"] == 1.5e9 // per_step
    assert planned["mine"]["epochs"] == pytest.approx(planned["mine"]["tokens"] / (300 * 61), rel=0.05)
    assert not out.exists()

    assert "Verdict" in isoflop("run", *arguments, "--out", out)
    with (out / "report/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {(row["arm"], row["seed"]) for row in rows if row["value"]} == {
        (arm, seed) for arm in ("control", "mlm", "mine") for seed in "01"
    }
    assert {float(row["flops"]) for row in rows if row["arm"] == "mine"} == {planned["mine"]["flops"]}
    assert sorted(run["state"] for run in isoflop("status", out, "--json")) == ["diverged"] * 2 + ["finished"] * 6
    (result,) = out.glob("runs/mine-*-seed0-*/result.json")
    assert json.loads(result.read_text())["metrics"]["parity_loss"] < 0.05

    before = files(out / "runs")
    isoflop("run", *arguments, "--out", out, "seeds=0,1,2")
    assert before.items() < files(out / "runs").items()
    assert len(list(out.glob("runs/mine-*"))) == 3

    study.write_text(STUDY.replace('batch["tokens"] %', '(batch["tokens"] + 1) %'))
    isoflop("run", *arguments, "--out", out, "seeds=0")
    assert (len(list(out.glob("runs/mine-*"))), len(list(out.glob("runs/mlm-*")))) == (4, 3)


def test_step_by_step(isoflop, toy, small, tmp_path):
    corpus, pieces, store, run = toy / "corpus.txt", tmp_path / "pieces", tmp_path / "store", tmp_path / "run"
    isoflop("tokenizer", corpus, "--kind", "wordpiece", "--size", 200, "--lowercase", "--out", pieces)
    assert isoflop("tokenize", pieces, "A good film", "--json")[0]["pieces"] == ["[CLS]", "a", "good", "film", "[SEP]"]
    counts = isoflop("prepare", corpus, "--tokenizer", pieces, "--out", store, "--json")
    assert counts["train_tokens"] + counts["validation_tokens"] == 300 * 61
    pretrain = ["pretrain", "--model", "modern-micro", "--objective", "mlm", "--corpus", store, *small, "--out", run]
    assert 0.99 * 3e9 < isoflop(*pretrain, "--budget", "3e9", "--json")["flops"] <= 3e9
    words = isoflop("fill-mask", run, "the good [MASK] ends. a bad song drags.", "--top", 3, "--json")[0]
    assert len(words) == 3 and all(word["token"] in corpus.read_text() for word in words)
    tune = ["finetune", run, "--task", toy / "tasks/tags", "--out", tmp_path / "tuned", "batch=8", "length=16"]
    assert isoflop(*tune, "devices=1", "--json")["metrics"]["accuracy"] > 0.9
    isoflop("export", tmp_path / "tuned", "--out", tmp_path / "exported")
    assert "NOUN" in json.loads((tmp_path / "exported/config.json").read_text())["label2id"]

    isoflop("tokenizer", corpus, "--kind", "bpe", "--size", 150, "--out", tmp_path / "other")
    before = files(store) | files(run)
    assert "another tokenizer" in isoflop(*pretrain, "--budget", "3e9", "--tokenizer", tmp_path / "other", status=2)
    assert files(store) | files(run) == before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--corpus", "nowhere"], "nowhere"),
        (["--corpus", "broken.jsonl"], "broken.jsonl, line 2"),
        (["--tasks", "odd"], "maybe"),
        (["optimizer.learning_rat=1"], "Did you mean 'optimizer.learning_rate'?"),
        (["seedss=1"], "Did you mean 'seeds'?"),
        (["finetune.max_row=1"], "max_rows"),
        (["arms.rdt.batch=8"], "Did you mean 'rtd'?"),
        (["batch=many"], "batch must be a whole number"),
        (["batch=12", "devices=8"], "does not divide over 8 devices"),
        (["budgets=1e3"], "under one step"),
        (["steps=100"], "over 1% apart"),
        (["steps=100", "budgets=1e12"], "Keep one"),
        (["arms.mlm.steps=100"], "Keep one"),
        (["finetune.steps=5", "finetune.epochs=5"], "Keep one"),
        (["tune.seeds=1,2"], "List them in seeds"),
        (["--corpus", "."], "lies in the corpus"),
        (["length=513"], "512 positions"),
        (["model=llama-tiny"], "MaskedLM trains the encoder architecture"),
    ],
)
def test_a_mistake_gets_one_message_before_any_training(isoflop, toy, small, tmp_path, monkeypatch, mistake, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    (tmp_path / "odd").mkdir()
    (tmp_path / "odd/train.conll").write_text("a\tyes\nb\tno\n\nb\tno\na\tyes\n")
    (tmp_path / "odd/dev.conll").write_text("a\tmaybe\nb\tno\n")
    usual = ["--corpus", toy / "corpus.txt", "--tasks", toy / "tasks/mood", *small]
    assert message in isoflop("run", "quickstart", "--out", "out", *usual, *mistake, status=2)
    assert not (tmp_path / "out").exists()


def test_other_files_are_never_overwritten(isoflop, toy, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    pretrain = ["pretrain", "--model", "modern-micro", "--objective", "mlm", "--budget", "1e12"]
    for command in (["run", "quickstart"], pretrain):
        assert "already holds other files" in isoflop(
            *command, "--corpus", toy / "corpus.txt", "--out", tmp_path, status=2
        )
    assert files(tmp_path) == {tmp_path / "notes.txt": b"mine"}


def test_a_preset_cannot_be_fine_tuned(isoflop, toy, tmp_path):
    assert "no weights" in isoflop("finetune", "bert-base", "--task", toy / "tasks/mood", "--out", tmp_path, status=2)


def test_help_does_not_import_jax():
    code = "import sys, isoflop.cli.main; assert not {'jax', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
