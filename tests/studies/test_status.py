import dataclasses
import io
import json
import shutil
import subprocess
import sys

import pytest
from rich.console import Console

import isoflop
from isoflop.errors import UserError
from isoflop.runs.folder import RunFolder
from isoflop.studies.status import RunStatus, status, status_table


def stop_at_step_40(run):
    (run / "result.json").unlink()
    (run / "metrics.jsonl").write_text(json.dumps({"step": 40, "loss": 4.5, "seconds": 20}) + "\n")


def test_every_state_of_a_study(synthetic_study, edit_json, monkeypatch):
    study = synthetic_study()
    shutil.rmtree(study / "0-0-1")
    edit_json(study / "0-0-2/0-0/result.json", state="diverged")
    for cell in ("1-0-1", "1-0-2", "2-0-0", "2-0-1"):
        shutil.rmtree(study / cell / "0-0")
    stop_at_step_40(study / "1-0-1")
    edit_json(study / "2-0-0/result.json", state="diverged", steps=7)
    (study / "2-0-0/metrics.jsonl").write_text('{"step": 7, "loss": NaN}\n')
    shutil.rmtree(study / "2-0-1")

    assert status(study)[:8] == [
        RunStatus("control seed 0", "finished", 0, 0, None, None, 1, 1),
        RunStatus("control seed 1", "pending", 0, 0, None, 36, 0, 1),
        RunStatus("control seed 2", "finished", 0, 0, None, None, 1, 1, finetunes_diverged=1),
        RunStatus("mlm 1e13 seed 0", "finished", 100, 100, 3.5, None, 1, 1),
        RunStatus("mlm 1e13 seed 1", "interrupted", 40, 100, 4.5, 30 + 36, 0, 1),
        RunStatus("mlm 1e13 seed 2", "pending", 100, 100, 3.5, 36, 0, 1),
        RunStatus("rtd 1e13 seed 0", "diverged", 7, 100, None, None, 0, 1),
        RunStatus("rtd 1e13 seed 1", "pending", 0, 100, None, None, 0, 1),
    ]
    json.dumps([dataclasses.asdict(run) for run in status(study)], allow_nan=False)
    monkeypatch.setattr(RunFolder, "is_running", lambda self: True)
    assert status(study)[4].state == "running"


def test_a_single_run(synthetic_study):
    run = synthetic_study() / "1-0-0"
    stop_at_step_40(run)
    assert status(run) == [RunStatus("1-0-0", "interrupted", 40, 100, 4.5, 30)]


def test_utilisation_and_time_left_follow_the_recent_pace(synthetic_study, edit_json):
    run = synthetic_study() / "1-0-0"
    stop_at_step_40(run)
    edit_json(run / "provenance.json", devices=["TPU v4"] * 2, precision="bfloat16")
    seconds = {10: 500, 20: 510, 30: 560, 40: 570, 50: 580}  # with compiling, and one validation
    rows = [{"step": step, "flops": step * 275e12, "seconds": seconds[step]} for step in seconds]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (found,) = status(run)
    assert (found.flops_per_second, found.utilisation, found.seconds_left) == (275e12, 0.5, 50)
    edit_json(run / "provenance.json", devices=["cpu"])
    assert status(run)[0].utilisation is None


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"step": 60, "mlm_loss": 6.9, "discriminator_recall": 0.0}, ["stuck", "word-frequency"]),
        ({"step": 60, "mlm_loss": 5.0, "discriminator_recall": 0.0}, ["stuck"]),
        ({"step": 60, "mlm_loss": 6.9, "discriminator_recall": None}, ["word-frequency"]),
        ({"step": 60, "mlm_loss": 5.0, "discriminator_recall": 0.1}, []),
        ({"step": 20, "mlm_loss": 6.9, "discriminator_recall": 0.0}, []),
    ],
)
def test_a_run_that_does_not_learn_is_flagged(synthetic_study, edit_json, row, expected):
    study = synthetic_study()
    stop_at_step_40(study / "1-0-0")
    edit_json(study / "1-0-0/provenance.json", baselines={"mlm_loss": 7.0, "lm_loss": 7.0})
    (study / "1-0-0/metrics.jsonl").write_text(json.dumps(row) + "\n")
    console = Console(width=200, record=True)
    console.print(status_table(status(study)))
    text = console.export_text()
    assert [word for word in ("stuck", "word-frequency") if word in text] == expected


@pytest.mark.slow
def test_a_thousand_runs_are_listed(synthetic_study):
    study = synthetic_study(lambda *_: 0.5, seeds=500)
    Console(file=io.StringIO()).print(status_table(statuses := status(study)))
    assert sum(run.steps > 0 for run in statuses) == 1000


@pytest.mark.parametrize("name", ["", "absent"])
def test_another_folder_is_the_users_error(tmp_path, name):
    with pytest.raises(UserError, match="neither a study nor a run"):
        status(tmp_path / name)


def test_the_table_keeps_names_as_text():
    console = Console(width=80, record=True)
    console.print(status_table([RunStatus("[/red] :smile:", "running", 40, 100, 4.5, 3725, 1, 4, 1)]))
    text = console.export_text()
    assert all(part in text for part in ("[/red] :smile:", "40/100", "1:02:05", "1/4", "1 diverged"))


def test_status_imports_nothing_numerical():
    program = "import sys, isoflop.studies.status; assert not {'jax', 'numpy', 'scipy', 'matplotlib'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_study_given_as_a_model_leads_to_its_runs(synthetic_study):
    study = synthetic_study(seeds=1)
    with pytest.raises(UserError, match=r"is a study.*isoflop status .* --json"):
        isoflop.load(study)
    assert [run.folder for run in status(study)] == ["", "1-0-0", "2-0-0"]
