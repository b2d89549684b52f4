"""What a launch copies and checks before it starts anything."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import isoflop
from isoflop.cli.main import main
from isoflop.errors import UserError
from isoflop.studies.launchers.launch import Launch, command, drafted


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dry_run": True}, "--dry-run needs --launcher local or slurm"),
        ({"launcher": "local", "setup": "true"}, "--setup needs --launcher slurm"),
        ({"launcher": "slurm", "throttle": 0}, "above 0"),
        ({"launcher": "slum"}, "Did you mean 'slurm'"),
        ({"launcher": "local", "overrides": {"hosts": 2}}, "Leave out hosts="),
        ({"launcher": "local", "corpus": print}, "Put it in the study file"),
        ({"launcher": "local", "shard": (2, 2)}, "from 0"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        isoflop.run("quickstart", tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="already holds other files"):
        isoflop.run("quickstart", tmp_path, launcher="local")


def test_a_dry_run_prints_whole_scripts_without_jax_and_writes_nothing(project, shape):
    before = set(project.rglob("*"))
    program = "import sys; from isoflop.cli.main import main; main(); assert 'jax' not in sys.modules"
    arguments = ["run", "mine.py", "--out", "out", "--launcher", "slurm", "--dry-run", "--sbatch", "gres=gpu:1"]
    arguments += ["seeds=0,1,2", "--shard", "1/2", *(f"{key}={value}" for key, value in shape.items())]
    printed = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    assert set(project.rglob("*")) == before
    assert printed.count("#!/bin/bash\n") == 4
    assert printed.count("#SBATCH --gres=gpu:1\n") == 2
    assert printed.count(" pretrain $SLURM_ARRAY_TASK_ID 3\n") == 1
    assert "--dependency=afterok:PREPARE,afterany:PRETRAIN:FINETUNE --kill-on-invalid-dep=yes report.sh\n" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "message"),
    [("optimizer.learning_rat=1", "Did you mean"), ("--corpus=absent.txt", "absent.txt"), ("budgets=1", "FLOPs")],
)
def test_a_mistake_is_found_before_anything_starts(project, shape, capfd, argument, message):
    settings = [f"{key}={value}" for key, value in shape.items()]
    assert main(["run", "mine.py", "--out", "out", "--launcher", "local", argument, *settings]) == 2
    assert message in capfd.readouterr().err
    assert not (project / "out").exists()


@pytest.mark.slow
def test_the_copy_holds_the_studys_modules_and_no_secret(project, shape, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    (project / "unused.py").write_text("TOKEN = 'hf_secret'")
    (project / "rate.json").write_text("0.001")
    reading = "config.optimizer.learning_rate = float(Path('rate.json').read_text())\n    return config"
    (project / "mine.py").write_text((project / "mine.py").read_text().replace("return config", reading))
    with drafted("mine.py", "out", shape, None, None, None, "elsewhere") as draft:
        draft.keep()
    files = {str(path.relative_to(draft.folder)): path.read_text() for path in draft.folder.rglob("*.*")}
    modules = ("modules/launched_objective.py", "modules/launched_numbers/small.py")
    assert files.keys() == {"launch.json", "study/mine.py", *modules}
    assert "hf_secret" not in json.dumps(files)
    assert draft.folder.parent == project / "elsewhere"

    # What the copy cannot hold stops a job, and does not change it.
    (project / "rate.json").write_text("0.002")
    job = subprocess.run([*command("jobs", draft.folder), "prepare", "0", "1"], capture_output=True, text=True)
    assert job.returncode == 1
    assert "mine.py now gives other settings" in job.stderr


@pytest.mark.slow
def test_a_shipped_study_is_read_from_its_copy(tmp_path):
    with drafted("quickstart", tmp_path / "out", {}, None, None, None, None) as draft:
        draft.keep()
    program = "import inspect, pathlib, sys; from isoflop.studies.launchers.snapshot import read\n"
    program += "print(inspect.getfile(read(pathlib.Path(sys.argv[1])).corpus))"
    source = subprocess.check_output([sys.executable, "-c", program, draft.folder], text=True)
    assert Path(source.strip()) == draft.folder / "experiments/quickstart.py"
    assert Launch.read(draft.folder).study == "quickstart"
