import json

import pytest

from isoflop.files import write_json
from isoflop.studies.manifest import CONTROL, Cell, Finetune, Manifest, TaskEntry, write_manifest


def write_run(folder, provenance, result, curve=()):
    folder.mkdir(parents=True)
    write_json(folder / "config.json", {"steps": 100})
    write_json(folder / "provenance.json", provenance)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in curve))
    common = {"state": "finished", "steps": 100, "tokens": 6400, "convention": "matmul", "seconds": 36}
    write_json(folder / "result.json", {**common, "device_hours": 0.01, **result})


def write_study(folder, score, arms=("mlm", "rtd"), budgets=(1e13,), seeds=3, tasks=("pos",), finetunes=1, name="demo"):
    """A finished study with no training: `score(arm, budget, seed, task, finetune_seed)` gives every accuracy.

    Pre-training is in `<arm's index, 0 for the control>-<budget's index>-<seed>/`, and its fine-tunes are inside
    that, in `<task's index>-<fine-tuning seed>/`.
    """
    rungs = [(0, CONTROL, 0, 0.0)]
    rungs += [(number, arm, rung, budget) for number, arm in enumerate(arms, 1) for rung, budget in enumerate(budgets)]
    cells = []
    for number, arm, rung, budget in rungs:
        for seed in range(seeds):
            place, runs = f"{number}-{rung}-{seed}", []
            if budget:
                curve = [
                    {"step": step, "flops": budget * step / 100, "loss": 3 + 50 / step, "seconds": 0.36 * step}
                    for step in range(10, 101, 10)
                ]
                curve[-1]["validation_loss"] = 3.6
                write_run(folder / place, {"corpus": "text"}, {"flops": budget, "metrics": {}}, curve)
            for index, task in enumerate(tasks):
                for repeat in range(finetunes):
                    runs.append(Finetune(task, repeat, f"{place}/{index}-{repeat}"))
                    metrics = {"accuracy": score(arm, budget, seed, task, repeat), "f1": 0.25}
                    write_run(folder / runs[-1].folder, {"task": task}, {"flops": 1e9, "metrics": metrics})
            steps, corpus = (100, "text") if budget else (0, "")
            cells.append(Cell(arm, budget, budget, seed, steps, corpus, place, tuple(runs)))
    entries = tuple(TaskEntry(task, "accuracy", task) for task in tasks)
    write_manifest(folder, Manifest(name, "matmul", entries, tuple(cells)))
    return folder


@pytest.fixture
def synthetic_study(tmp_path):
    """Takes a function that gives scores, or a table of them by arm and seed."""

    def build(score=None, **shape):
        table = score or {CONTROL: [0.60, 0.61, 0.59], "mlm": [0.75, 0.77, 0.73], "rtd": [0.70, 0.71, 0.69]}
        function = score if callable(score) else lambda arm, budget, seed, *_: table[arm][seed]
        return write_study(tmp_path / "study", function, **shape)

    return build


@pytest.fixture
def write_study_file(tmp_path):
    def call(*lines):
        start = ["config = study('modern-micro')", "config.arms = {'mlm': arm('mlm')}"]
        body = "".join(f"    {line}\n" for line in (*start, *lines, "return config"))
        (tmp_path / "study.py").write_text(f"from isoflop import arm, study\ndef get_config(long=True):\n{body}")
        return tmp_path / "study.py"

    return call


@pytest.fixture
def edit_json():
    def edit(path, **changes):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit
