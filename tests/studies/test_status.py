import dataclasses
import json
import shutil
import subprocess
import sys

import pytest
from rich.console import Console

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
