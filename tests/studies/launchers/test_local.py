"""The local launcher, with stand-ins for GPUs."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import isoflop
from isoflop.cli.main import main
from isoflop.errors import UserError
from isoflop.studies.launchers import local

WORKER = """
import json, os, signal, sys, time
from pathlib import Path

def save(*_):
    time.sleep(0.5)
    Path(sys.argv[1], f"saved-{index}").touch()
    sys.exit(143)

signal.signal(signal.SIGTERM, save)
for stage, index in map(str.split, sys.stdin):
    log = Path(sys.argv[1], "logs", f"{stage}-{index}.log")
    if f"{stage} {index}" == os.environ.get("FAILING"):
        log.write_text("Traceback\\nValueError: no good\\n")
        sys.exit(1)
    place = {"process": os.getpid(), "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "cores": [*os.sched_getaffinity(0)]}
    log.write_text(json.dumps(place))
    if stage == os.environ.get("ENDLESS"):
        if index == "1":
            while not log.with_name(f"{stage}-0.log").read_text():
                time.sleep(0.01)
            os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)
    print(flush=True)
"""


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvidia-smi").write_text("#!/bin/sh\necho GPU-aa\necho GPU-bb\n")
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", local.FRACTION):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(local, "command", lambda module, folder: [sys.executable, "-S", "-c", WORKER, str(folder)])
    monkeypatch.setattr(isoflop, "report", lambda out: isoflop.studies.launchers.Submission(out, ""), raising=False)


def places(folder):
    logs = {path.stem: path.read_text() for path in (folder / "logs").iterdir()}
    return {job: json.loads(text) for job, text in logs.items() if text.startswith("{")}


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["GPU-aa", "GPU-bb"]), ("3, 1", ["3", "1"]), ("MIG-x", ["MIG-x"]), ("0,-1,1", ["0"]), ("", []), ("-1", [])],
)
def test_each_visible_gpu_gets_a_worker(two_gpus, monkeypatch, visible, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus = [slot.environment for slot in local.slots() if slot.core is None]
    assert gpus == [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in expected]


def test_workers_that_share_a_gpu_split_its_memory(two_gpus, monkeypatch):
    assert [tuple(slot.environment.values()) for slot in local.slots(3)] == [
        ("GPU-aa", "0.2500"),
        ("GPU-bb", "0.2500"),
    ] * 3
    monkeypatch.setenv(local.FRACTION, ".9")
    assert {slot.environment[local.FRACTION] for slot in local.slots(2)} == {"0.4500"}


def test_workers_live_on_and_keep_to_their_gpu(two_gpus, stand_in, draft):
    local.run(drafted := draft(12), 2, None, dry_run=False)
    found = places(drafted.folder)
    del found["prepare-0"]
    assert len(found) == 24
    workers = {(place["process"], place["gpu"]) for place in found.values()}
    assert sorted(gpu for _, gpu in workers) == ["GPU-aa", "GPU-aa", "GPU-bb", "GPU-bb"]


def test_cpu_workers_are_pinned(stand_in, draft):
    cores = sorted(os.sched_getaffinity(0))[:3]
    local.run(drafted := draft(), 1, 3, dry_run=False)
    found = places(drafted.folder)
    assert len(found.pop("prepare-0")["cores"]) == len(os.sched_getaffinity(0))
    assert {tuple(place["cores"]) for place in found.values()} == {(core,) for core in cores}


def test_a_failed_job_loses_no_other(stand_in, draft, monkeypatch):
    monkeypatch.setenv("FAILING", "pretrain 1")
    with pytest.raises(UserError, match=r"pretrain 1 failed on core \d+: ValueError: no good .*pretrain-1\.log"):
        local.run(drafted := draft(), 1, 1, dry_run=False)
    assert places(drafted.folder).keys() == {"prepare-0", "pretrain-0", "finetune-0", "pretrain-2", "finetune-2"}


def test_an_interrupt_is_passed_on_and_waited_for(two_gpus, stand_in, draft, monkeypatch):
    monkeypatch.setenv("ENDLESS", "pretrain")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    with pytest.raises(KeyboardInterrupt):
        local.run(drafted := draft(), 1, None, dry_run=False)
    signal.signal(signal.SIGINT, before)
    assert sorted(path.name for path in drafted.folder.glob("saved-*")) == ["saved-0", "saved-1"]
    assert "pretrain-2" not in places(drafted.folder)


@pytest.mark.slow
def test_a_stopped_launch_resumes_to_the_plain_result(project, shape, assert_as_plain, two_gpus, monkeypatch, capfd):
    arguments = ["run", "mine.py", "--out", "out", "--launcher", "local", "--per-gpu", "2"]
    arguments += [f"{key}={value}" for key, value in shape.items()]
    monkeypatch.setenv("SLOW_WHILE", "slow")
    (project / "slow").touch()
    with subprocess.Popen([sys.executable, "-m", "isoflop", *arguments, "--throttle", "1"]) as launcher:
        while launcher.poll() is None and not any(log.read_text() for log in project.glob("out/runs/*/metrics.jsonl")):
            time.sleep(0.2)
        launcher.terminate()
    assert launcher.returncode == 143
    assert {run.name.split()[0]: run.state for run in isoflop.status("out")}["mine"] == "interrupted"

    (project / "slow").unlink()
    assert main([*arguments, "broken=true"]) == 2
    assert "pretrain 2 failed on GPU GPU-aa: RuntimeError: this arm cannot start (log: " in capfd.readouterr().err
    first, second = (log.read_text() for log in sorted(project.glob("out/launches/*/logs/pretrain-1.log")))
    assert 'training with ["GPU-aa", "0.3750"]' in first
    assert "resuming at step" in second
    assert_as_plain(project / "out")
