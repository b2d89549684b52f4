"""When the paper's scores stand beside ours. The runs' records are real, and their scores made up."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

import isoflop
from isoflop.data.tokenizer_training import train_tokenizer
from isoflop.files import write_json
from isoflop.studies.design import design
from isoflop.studies.manifest import Cell, Finetune, Manifest, TaskEntry, write_manifest
from isoflop.studies.published import published_points
from isoflop.studies.results import read_results
from isoflop.tasks.finetuning import Finetuning
from isoflop.tasks.glue import GLUE
from isoflop.tasks.task import Split, Task
from isoflop.training.pretraining import Pretraining

ROWS = {
    "cola": 8551,
    "sst2": 67349,
    "mrpc": 3668,
    "stsb": 5749,
    "qqp": 363846,
    "mnli": 392702,
    "qnli": 104743,
    "rte": 2490,
}


@cache
def glue_task(name, rows):
    layout = GLUE[name]
    kind, train = "classification" if layout.labels else "similarity", Split([("a", "b")] * rows, [0, 1] * rows)
    task = Task(name, kind, layout.labels, train, {}, layout.metrics, layout.symmetric, layout.epochs)
    vars(task)["hash"] = name  # which would read every row
    return task


@pytest.fixture(scope="module")
def tokenizer(toy, tmp_path_factory):
    return train_tokenizer([toy / "corpus.txt"], "wordpiece", 100, tmp_path_factory.mktemp("words") / "tokenizer")


@pytest.fixture
def recorded(tmp_path, tokenizer):
    def write(folder, config, **result):
        (tmp_path / "study" / folder).mkdir(parents=True)
        write_json(tmp_path / "study" / folder / "config.json", config)
        write_json(tmp_path / "study" / folder / "result.json", {"state": "finished", "metrics": {}} | result)

    def build(study, overrides, rows=ROWS):
        asked, cells = design(study, overrides, None, None), []
        tasks = [glue_task(*each) for each in rows.items()]
        for variant, budget in ((variant, budget) for budget in asked.budgets or [1e19] for variant in asked.trained):
            setup, folder = variant.setups[0], f"run{len(cells)}"
            config = replace(setup.request.config, steps=setup.request.config.steps or 9)
            write(folder, Pretraining(config, SimpleNamespace(hash="text"), setup.request.execution, None).record)
            for task in tasks:
                run = Finetuning(
                    setup.finetune_config(task), task, config.model, tokenizer, "", setup.request.execution
                )
                write(f"{folder}/{task.name}", run.record, metrics={task.metrics[0]: 0.8})
            runs = tuple(Finetune(task.name, 0, f"{folder}/{task.name}") for task in tasks)
            place = {"qualifier": variant.qualifier, "swept": variant.swept}
            cells.append(Cell(variant.arm, budget, budget, 0, config.steps, "text", folder, runs, **place))
        entries = tuple(TaskEntry(task.name, task.metrics[0], task.hash) for task in tasks)
        write_manifest(tmp_path / "study", Manifest(study, asked.convention, entries, tuple(cells)))
        return tmp_path / "study"

    return build


def scores(folder):
    return [point.score for point in published_points(folder, read_results(folder)).values()]


@pytest.mark.parametrize(
    ("study", "overrides", "expected"),
    [
        ("mlm_vs_electra", {"size": "small"}, [74.1, 76.0, 77.7, 79.0, 75.1, 79.9]),
        ("mlm_vs_electra", {"size": "base", "model": "bert-base"}, [82.2, 85.1]),
        ("mlm_vs_electra", {"size": "large"}, [87.2, 89.0]),
        ("efficiency", {"size": "base"}, [82.2, 82.4, 82.4, 84.3, 85.0]),
        ("weight_sharing", {"size": "base"}, [83.6, 84.3, 84.4]),
        ("mlm_vs_electra", {"size": "base", "objective.discriminator_weight": 10}, [82.2]),
        ("mlm_vs_electra", {"size": "gpu", "budgets": "1.4e18"}, []),
        ("weight_sharing", {"size": "base", "steps": 1000}, []),
        ("weight_sharing", {"size": "small"}, []),
    ],
)
def test_the_papers_scores_stand_beside_its_runs(recorded, study, overrides, expected):
    assert scores(recorded(study, overrides)) == expected


@pytest.mark.parametrize(
    "override",
    [
        "model.layers=6",
        "model.vocabulary_size=8000",
        "convention=matmul",
        "budgets=1e15",
        "length=128",
        "optimizer.kind=muon",
        "objective.mask_rate=0.3",
        "finetune.max_rows=300",
        "finetune.max_dev_rows=100",
        "finetune.rte.epochs=3",
    ],
)
def test_no_other_setting_poses_as_the_papers(recorded, override):
    assert scores(recorded("mlm_vs_electra", dict([("size", "base"), override.split("=")]))) == []


@pytest.mark.parametrize("rows", [ROWS | {"mnli": 12925}, ROWS | {"wnli": 635}, {"cola": 8551}])
def test_no_other_tasks_pose_as_the_papers(recorded, rows):
    assert scores(recorded("mlm_vs_electra", {"size": "base"}, rows)) == []


def test_a_bundle_reports_them_with_credit(recorded, tmp_path):
    isoflop.bundle(recorded("weight_sharing", {"size": "base"}), tmp_path / "bundle", study="weight_sharing")
    page = (isoflop.report(tmp_path / "bundle").folder / "report.md").read_text()
    assert page.count("Stars are the ELECTRA paper's scores (Clark et al. 2020)") == 2
    assert all(f"{score} | Section 3.2" in page for score in (83.6, 84.3, 84.4))
