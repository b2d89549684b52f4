"""The sbatch scripts, read and run without Slurm."""

import os
import random
import re
import subprocess
from dataclasses import replace

import pytest

from isoflop.errors import UserError
from isoflop.studies.launchers.slurm import Site, submit


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """The only programs there are, so that no test here finds a real Slurm."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def add(name, body):
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)

    return add


def options(draft, site):
    scripts = submit(draft, site, dry_run=True).scripts
    return {stage: dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=?(.*)", script)) for stage, script in scripts.items()}


def test_options_reach_the_stages_that_can_use_them(draft):
    given = {"partition": "gpu", "gres": "gpu:4", "nodes": 2, "ntasks-per-node": 4, "exclusive": True}
    given |= {"prepare.partition": "cpu", "finetune.gres": "gpu:1", "report.exclusive": "", "comment": 'a "b" #c'}
    found = options(draft(), Site(given, throttle=2))

    def column(name):
        return [stage.get(name) for stage in found.values()]

    assert list(found) == ["prepare", "pretrain", "finetune", "report"]
    assert column("partition") == ["cpu", "gpu", "gpu", "gpu"]
    assert column("gres") == [None, "gpu:4", "gpu:1", None]
    assert column("nodes") == ["1", "2", "1", "1"]
    assert column("ntasks-per-node") == [None, "4", None, None]
    assert column("exclusive") == ["", "", "", None]
    assert column("signal") == [None, "TERM@300", "TERM@300", None]
    assert found["pretrain"]["array"] == "0-2%2"
    assert found["pretrain"]["comment"] == r'"a \"b\" #c"'


def test_tuning_takes_the_options_of_its_kind_of_stage(draft):
    drafted = draft()
    drafted.launch.stages.insert(1, replace(drafted.launch.stages[1], stage="tune-pretrain"))
    found = options(drafted, Site({"tune-pretrain.time": "30", "pretrain.time": "600", "pretrain.nodes": 2}))
    assert [(found[stage]["time"], found[stage]["nodes"]) for stage in ("tune-pretrain", "pretrain")] == [
        ("30", "2"),
        ("600", "2"),
    ]


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [("2", 30), ("4:00", 60), ("0:10:00", 150), ("0-0:08:00", 120), ("1:00:00", 300), ("2-00", 300), ("0", 300)],
)
def test_the_warning_leaves_most_of_a_short_limit(draft, limit, seconds):
    assert options(draft(), Site({"time": limit}))["pretrain"]["signal"] == f"TERM@{seconds}"


def test_arrays_fit_the_cluster(draft, programs):
    assert options(draft(5000), Site({}))["pretrain"]["array"] == "0-1000"
    programs("sbatch", "exit 1")
    programs("scontrol", "echo 'MaxArraySize = 100'; echo 'SchedulerParameters = max_array_tasks=40,defer'")
    assert options(draft(5000), Site({}))["pretrain"]["array"] == "0-39"
    assert options(draft(5000), Site({}, array_size=8))["pretrain"]["array"] == "0-7"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pretrian.time": "1"}, "Did you mean 'pretrain'"),
        ({"--time": "1"}, "without dashes"),
        ({"array": "0-9"}, "itself"),
        ({"comment": "a\n#SBATCH --nodes=9"}, "line break"),
        ({"prepare.ntasks": 2}, "one process"),
    ],
)
def test_bad_options_are_refused(draft, given, message):
    with pytest.raises(UserError, match=message):
        submit(draft(), Site(given), dry_run=True)


def test_a_missing_sbatch_is_named(draft, tmp_path):
    with pytest.raises(UserError, match="no sbatch here"):
        submit(draft(), Site({}), dry_run=False)
    assert not (tmp_path / "out").exists()


def test_paths_stay_text(draft, programs, tmp_path):
    programs("srun", r'printf "%s\0" "$PWD" "$GREETING" "${@: -4:1}" > "$SEEN"')
    generator, pieces = random.Random(0), [*" '\"\\%$`;#\n\r\té*!", "$(exit)", "%a", "\n#SBATCH --nodes=9"]
    for trial in range(40):
        folder = tmp_path / f"{trial}{''.join(generator.choices(pieces, k=trial % 6 + 1))}"
        drafted = draft(out=folder)
        drafted = replace(drafted, launch=replace(drafted.launch, directory=str(folder)))
        drafted.keep()
        script = submit(drafted, Site({}, setup="export GREETING='a b' # note"), dry_run=True).scripts["pretrain"]
        environment = os.environ | {"SEEN": str(tmp_path / "seen"), "SLURM_ARRAY_TASK_ID": "0"}
        subprocess.run(["/bin/bash", "-c", script], env=environment, check=True)
        assert (tmp_path / "seen").read_bytes().decode().split("\0")[:3] == [str(folder), "a b", str(drafted.folder)]
        assert "\n#SBATCH --nodes" not in script
