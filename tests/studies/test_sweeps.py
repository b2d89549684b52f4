"""Sweeps, tuning and shards from a user's study file, with real training."""

import csv
import json
import shutil

import pytest

import isoflop
from isoflop.errors import Busy, UserError
from isoflop.studies import budgets, running
from isoflop.studies.design import design
from isoflop.studies.manifest import read_manifest
from isoflop.tasks.finetuning import Finetuning
from isoflop.tasks.sources import load_tasks
from isoflop.training.pretraining import Pretraining

GRID = "config.sweep = {'objective.mask_rate': [0.15, 0.3], 'optimizer.learning_rate': [1e-4, 1e-3, 1e-2]}"
TUNE = "config.tune = {'optimizer.learning_rate': [1e-2, 1e9], 'finetune.learning_rate': [1e-7, 3e-3]}"


@pytest.fixture
def settings(toy, tiny):
    finetune = {"finetune.steps": 10, "finetune.batch": 8, "finetune.length": 16, "validations": 1}
    return tiny | finetune | {"steps": 10, "seeds": [0], "corpus": toy / "corpus.txt", "tasks": toy / "tasks/tags"}


def scores(out):
    with (out / "report/results.csv").open() as file:
        return [row | {"device_hours": ""} for row in csv.DictReader(file) if row["main"] == "True"]


def results(out):
    return {str(path.relative_to(out)): path.read_bytes() for path in out.glob("runs/**/result.json")}


def pretrained(out):
    return sorted(path.parent.name for path in out.glob("runs/*/result.json"))


@pytest.mark.slow
def test_a_grid_runs_to_its_ablations_widens_and_shards(write_study_file, settings, tmp_path):
    study, out = write_study_file(GRID), tmp_path / "whole"
    assert isoflop.run(study, out, settings).complete
    whole = scores(out)
    assert [(row["objective.mask_rate"], row["optimizer.learning_rate"]) for row in whole] == [
        ("", ""), *((rate, step) for rate in ("0.15", "0.3") for step in ("0.0001", "0.001", "0.01"))
    ]  # fmt: skip
    for cell in read_manifest(out).cells[1:]:
        config = json.loads((out / cell.folder / "config.json").read_text())
        assert [config["objective"]["mask_rate"], config["optimizer"]["learning_rate"]] == list(cell.swept.values())
    for key in ("objective.mask_rate", "optimizer.learning_rate"):
        assert all((out / f"report/ablation-{key}.{kind}").is_file() for kind in ("tex", "png", "pdf"))
        assert f"## Ablation of {key}" in (out / "report/report.md").read_text()

    first, second = tmp_path / "0", tmp_path / "1"
    assert not any(isoflop.run(study, tmp_path / str(index), settings, shard=(index, 2)).complete for index in (0, 1))
    assert len(pretrained(first)) == len(pretrained(second)) == 3
    for path in filter(lambda path: path.is_file(), [first / "study.json", *first.glob("data/**/*")]):
        assert path.read_bytes() == (second / path.relative_to(first)).read_bytes()
    shutil.copytree(second, first, dirs_exist_ok=True)
    isoflop.report(first)
    assert scores(first) == whole

    before = results(out)
    isoflop.run(study, out, settings | {"sweep.optimizer.learning_rate": "1e-4,0.001,3e-3,1e-2,0.01"})
    assert before.items() < results(out).items()
    assert (len(pretrained(out)), len(scores(out))) == (8, 9)


def test_tuning_never_reads_the_dev_split_and_flags_an_edge(write_study_file, settings, toy, tmp_path, monkeypatch):
    study, out, settings = write_study_file(TUNE), tmp_path / "out", settings | {"seeds": [0, 1]}

    class Sealed(dict):
        def refuse(self, *_):
            raise AssertionError("tuning read the dev split")

        __getitem__ = __iter__ = items = values = get = refuse

    def sealed_tasks(sources):
        (task,) = load_tasks(sources)
        assert task.hash
        object.__setattr__(task, "dev", Sealed())
        return [task]

    asked = design(study, settings, None, None)
    running.run_jobs(asked, out, "prepare", [0])
    planned = (out / "study.json").read_bytes()
    assert not any(cell.tuned for cell in read_manifest(out).cells)
    with pytest.raises(UserError, match=r"tuning of mlm has not finished"):
        running.run_jobs(asked, out, "pretrain", [2])
    with monkeypatch.context() as patch:
        patch.setattr("isoflop.studies.work.load_tasks", sealed_tasks)
        for stage in running.stages(asked)[1:4]:  # up to the last choice
            running.run_jobs(asked, out, stage.name, reversed(range(stage.jobs)))
    chosen = {cell.arm: cell.tuned for cell in read_manifest(out).cells}
    assert chosen == {
        "control": {"finetune.learning_rate": 3e-3},
        "mlm": {"optimizer.learning_rate": 1e-2, "finetune.learning_rate": 3e-3},
    }

    report = isoflop.run(study, out, settings)
    assert len(pretrained(out)) == 3  # two trials, of which the winner is seed 0's run, and seed 1's
    assert (out / "study.json").read_bytes() == planned
    assert "2 of 2 tuning winners lie at the grid's edge" in report.verdict
    page = (out / "report/report.md").read_text()
    assert "0.003 (highest)" in page and "chosen: edge" in page and page.count(" diverged |") == 2
    assert [row["finetune.learning_rate"] for row in scores(out) if row["value"]] == ["0.003"] * 4
    assert len(isoflop.status(out)) == 4 + 6


@pytest.mark.slow
def test_tuned_shards_in_separate_folders_equal_the_whole(write_study_file, settings, tmp_path):
    study, settings = write_study_file(TUNE), settings | {"seeds": [0, 1], "sweep.optimizer.weight_decay": "0,0.1"}
    isoflop.run(study, tmp_path / "whole", settings)
    for index in (0, 1):
        isoflop.run(study, tmp_path / str(index), settings, shard=(index, 2))
    assert sorted([*results(tmp_path / "0"), *results(tmp_path / "1")]) == sorted(results(tmp_path / "whole"))
    shutil.copytree(tmp_path / "1", tmp_path / "0", dirs_exist_ok=True)
    isoflop.report(tmp_path / "0")
    assert scores(tmp_path / "0") == scores(tmp_path / "whole")


@pytest.mark.slow
def test_without_tasks_the_lowest_validation_loss_wins(write_study_file, settings, tmp_path):
    study = write_study_file("config.tune = {'optimizer.learning_rate': [1e-6, 1e-2, 1e9]}")
    report = isoflop.run(study, tmp_path / "out", settings | {"tasks": []})
    assert read_manifest(tmp_path / "out").cells[-1].tuned == {"optimizer.learning_rate": 1e-2}
    assert "edge" not in report.verdict


@pytest.mark.slow
def test_a_busy_run_is_left_for_last_and_fine_tuning_sweeps_share_it(write_study_file, settings, tmp_path, monkeypatch):
    study, labels = write_study_file("config.sweep = {'finetune.learning_rate': [1e-3, 3e-3]}"), []

    def held(run):
        def call(self, folder, label, *arguments, **options):
            labels.append(label)
            if label == labels[0] and labels.count(label) < 3:
                raise Busy(label)
            return run(self, folder, label, *arguments, **options)

        return call

    for kind in (Pretraining, Finetuning):
        monkeypatch.setattr(kind, "run", held(kind.run))
    monkeypatch.setattr(running, "SECONDS_BETWEEN_TRIES", 0)
    assert isoflop.run(study, tmp_path / "out", settings).complete
    assert [label == labels[0] for label in labels] == [True, False, False, False, False, True, True]
    assert len(pretrained(tmp_path / "out")) == 1
    assert [row["control"] for row in scores(tmp_path / "out")] == 2 * [
        f"control (finetune.learning_rate={rate})" for rate in (0.001, 0.003)
    ]


@pytest.mark.slow
def test_a_swept_corpus_and_tokenizer_are_compared(write_study_file, settings, toy, tmp_path):
    text, other = settings.pop("corpus"), tmp_path / "other.txt"
    other.write_text(text.read_text().replace("song", "poem"))
    points = [{"corpus": text}, {"corpus": {str(text): 3, str(other): 1}}, {"corpus": text, "tokenizer.kind": "bpe"}]
    assert isoflop.run(write_study_file(), tmp_path / "out", settings | {"sweep": points}).complete
    cells = read_manifest(tmp_path / "out").cells
    assert [cell.swept["tokenizer.kind"] for cell in cells] == 2 * ["wordpiece", "wordpiece", "bpe"]
    assert [len({getattr(cell, name) for cell in cells[3:]}) for name in ("corpus", "store", "control")] == [2, 3, 3]


def test_a_job_builds_only_its_own_cell(write_study_file, settings, tmp_path, monkeypatch):
    del settings["steps"], settings["model.layers"]
    study = write_study_file("config.budgets = [1e9]", "config.sweep = {'model.layers': list(range(1, 101))}")
    asked, out, priced = design(study, settings, None, None), tmp_path / "out", []
    out.mkdir()
    (out / "study.json").write_text("{}")
    price = budgets._priced
    monkeypatch.setattr("isoflop.studies.budgets._priced", lambda config: priced.append(config) or price(config))
    monkeypatch.setattr("isoflop.studies.work.load_tasks", None)
    monkeypatch.setattr(Pretraining, "run", lambda *_: None)
    running.run_jobs(asked, out, "pretrain", [100])
    assert {config.model.layers for config in priced} == {1}
