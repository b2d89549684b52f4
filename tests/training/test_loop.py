"""Whatever stops a run, it ends as if nothing had."""

import json
import os
import random
import resource
import shutil
import signal
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from tensorboardX.proto.event_pb2 import Event

import isoflop
from isoflop.errors import UserError
from isoflop.runs import log
from isoflop.runs.folder import RunFolder
from isoflop.training import pretraining
from isoflop.training.checkpoints import read_final
from isoflop.training.claims import claimed
from isoflop.training.devices import Execution
from isoflop.training.loop import train

STEPS = 14


@pytest.fixture(scope="module")
def job_for(toy, tiny, tmp_path_factory):
    """The job of a real pre-training run, with rows at steps 4, 7 (scored), 8, 12 and 14 (scored)."""

    @cache
    def build(**overrides):
        jobs, settings = [], {"steps": STEPS, "validations": 2, "validation_batches": 1, "precision": "float32"}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pretraining, "train", lambda job, *_: jobs.append(job) or {"state": "diverged"})
            out = tmp_path_factory.mktemp("job")
            isoflop.pretrain("modern-micro", "mlm", toy / "corpus.txt", out, tiny | settings | overrides)
        return jobs[0]

    return build


@pytest.fixture(scope="module")
def job(job_for):
    return job_for()


@pytest.fixture(scope="module")
def expected(job, tmp_path_factory):
    launch(job, folder := tmp_path_factory.mktemp("whole"))
    return outcome(folder)


def launch(job, folder, **execution):
    run = RunFolder(folder)
    with claimed(run, {"steps": job.steps}) as result:
        return result or train(job, run, Execution(log_every=4, **execution))


def outcome(folder):
    run = RunFolder(folder)
    rows = [[item for item in row.items() if "second" not in item[0]] for row in run.metrics()]
    assert [path.name for path in run.checkpoints.iterdir()] == ["final"]
    return rows, run.result()["metrics"], jax.tree.map(np.ndarray.tobytes, read_final(run.checkpoints))


def during(job, step, action):
    return replace(job, batch=lambda now: (action() if now == step else None, job.batch(now))[1])


def stop(job, folder, step, **execution):
    """Sends SIGTERM during the step that ends at `step`."""
    with pytest.raises(SystemExit, match="143"):
        launch(during(job, step - 1, lambda: signal.raise_signal(signal.SIGTERM)), folder, **execution)


@pytest.mark.parametrize("steps", [(2, 4, 6), (7, 9, 11), (14,)])
def test_sigterm_saves_at_once_and_changes_nothing(job, expected, tmp_path, steps):
    handler = signal.getsignal(signal.SIGTERM)
    for step in steps:
        stop(job, tmp_path, step)
        assert RunFolder(tmp_path).saved_steps()[0] == step and len(RunFolder(tmp_path).saved_steps()) <= 2
    assert signal.getsignal(signal.SIGTERM) is handler
    launch(job, tmp_path)
    assert outcome(tmp_path) == expected
    assert [leg["step"] for leg in RunFolder(tmp_path).provenance()["legs"]] == [0, *steps]


def test_ctrl_c_cuts_scoring_short_and_saves(job, expected, tmp_path):
    def score(_):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("Scoring went on.")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        launch(replace(job, score=score), tmp_path)
    signal.signal(signal.SIGINT, before)
    assert RunFolder(tmp_path).saved_steps() == [7]
    with ThreadPoolExecutor() as pool:  # where no handler can be set
        pool.submit(launch, job, tmp_path).result()
    assert outcome(tmp_path) == expected


@pytest.fixture(scope="module")
def stopped(job, tmp_path_factory):
    stop(job, folder := tmp_path_factory.mktemp("stopped"), 10, checkpoint_minutes=0)
    assert RunFolder(folder).saved_steps() == [10, 8]
    return folder


def largest(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda folder: os.truncate(largest(folder), 1000),
    "missing": lambda folder: largest(folder).unlink(),
    "flipped": lambda folder: flip(largest(folder), largest(folder).stat().st_size // 2),
    "notes": lambda folder: flip(folder / "notes.json", (folder / "notes.json").read_text().index('"row"') + 7),
    "unfinished": lambda folder: (folder / "default").rename(folder / "default.orbax-checkpoint-tmp"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(job, expected, stopped, tmp_path, caplog, damage):
    shutil.copytree(stopped, tmp_path, dirs_exist_ok=True)
    DAMAGE[damage](tmp_path / "checkpoints" / "10")
    launch(job, tmp_path)
    assert "10 is damaged or unfinished. Going back to the one of step 8." in caplog.text
    assert outcome(tmp_path) == expected


@pytest.mark.slow
def test_no_flipped_bit_changes_the_result(job, expected, stopped, tmp_path):
    generator = random.Random(0)
    files = [path.relative_to(stopped) for path in (stopped / "checkpoints" / "10").rglob("*") if path.is_file()]
    for index, name in enumerate(file for file in sorted(files) if (stopped / file).stat().st_size):
        folder = shutil.copytree(stopped, tmp_path / str(index))
        flip(folder / name, generator.randrange((folder / name).stat().st_size))
        launch(job, folder)
        assert outcome(folder) == expected


def test_checkpoints_that_cannot_be_read_are_not_deleted(job, stopped, tmp_path, monkeypatch):
    shutil.copytree(stopped, tmp_path, dirs_exist_ok=True)
    for reason, message in (("RESOURCE_EXHAUSTED", "left as it is"), ("no such array", "No checkpoint")):

        def fail(*_, reason=reason, **__):
            raise ValueError(reason)

        monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", fail)
        with pytest.raises(UserError, match=message):
            launch(job, tmp_path)
        assert RunFolder(tmp_path).saved_steps() == [10, 8]


def test_damaged_final_weights_are_refused(job, tmp_path):
    launch(job, tmp_path)
    DAMAGE["flipped"](tmp_path / "checkpoints" / "final")
    with pytest.raises(UserError, match="damaged"):
        read_final(tmp_path / "checkpoints")


def test_a_checkpoint_of_the_first_release_resumes(job, expected, stopped, tmp_path):
    shutil.copytree(stopped, tmp_path, dirs_exist_ok=True)
    like = job.trainer.abstract_state(job.batch(0))._asdict()
    state = jax.tree.map(np.array, ocp.StandardCheckpointer().restore(stopped / "checkpoints/8/default", like))
    shutil.rmtree(tmp_path / "checkpoints")
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        manager.save(8, args=ocp.args.StandardSave(state))
    launch(replace(job, start=None), tmp_path)
    assert outcome(tmp_path) == expected


def test_a_full_disk_leaves_the_last_checkpoint(job, expected, stopped, tmp_path, caplog):
    shutil.copytree(stopped, tmp_path, dirs_exist_ok=True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    filling = during(job, 11, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
    try:
        with pytest.raises(UserError, match="The disk is full"):
            launch(filling, tmp_path, checkpoint_minutes=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert all(json.loads(path.read_text()) for path in tmp_path.rglob("*.json"))
    launch(job, tmp_path)
    assert outcome(tmp_path) == expected
    assert RunFolder(tmp_path).provenance()["legs"][-1]["step"] == 10


def test_resuming_reads_only_the_ends_of_the_log(job, stopped, tmp_path, monkeypatch):
    shutil.copytree(stopped, tmp_path, dirs_exist_ok=True)
    lines = (stopped / "metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_text("".join(50_000 * lines[:1] + lines))
    parsed, parse = [], log._parse
    monkeypatch.setattr(log, "_parse", lambda line: parsed.append(line) or parse(line))
    assert launch(job, tmp_path)["state"] == "finished"
    assert len(parsed) < 10


@pytest.mark.slow
def test_a_checkpoint_saved_on_8_devices_continues_on_2(job_for, expected, tmp_path):
    stop(job_for(devices=8, fsdp=4), tmp_path, 6)
    result = launch(job_for(devices=2, fsdp=2), tmp_path)
    legs = RunFolder(tmp_path).provenance()["legs"]
    assert [(leg["step"], len(leg["devices"])) for leg in legs] == [(0, 8), (6, 2)]
    assert result["metrics"] == pytest.approx(expected[1], rel=1e-4)
    for found, wanted in zip(*(jax.tree.leaves(each[2]) for each in (outcome(tmp_path), expected)), strict=True):
        np.testing.assert_allclose(np.frombuffer(found, np.float32), np.frombuffer(wanted, np.float32), atol=1e-4)


def test_provenance_holds_nothing_of_the_environment(job, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_planted")
    launch(job, tmp_path)
    text = (tmp_path / "provenance.json").read_text()
    assert "hf_planted" not in text and "/" not in text


def records(path):
    content = path.read_bytes()
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        yield content[12 : 12 + size]
        content = content[16 + size :]


def test_tensorboard_has_each_row_once_and_a_profile(job, expected, tmp_path):
    stop(job, tmp_path, 6, tensorboard=True)
    (first,) = (tmp_path / "tensorboard").iterdir()
    first.rename(first.with_name("events.0"))  # files are named by the second
    launch(job, tmp_path, tensorboard=True, profile=2)
    events = [Event.FromString(each) for path in sorted((tmp_path / "tensorboard").iterdir()) for each in records(path)]
    losses = [(each.step, value.simple_value) for each in events for value in each.summary.value if value.tag == "loss"]
    assert losses == [(row["step"], np.float32(row["loss"])) for row in RunFolder(tmp_path).metrics()]
    assert list(tmp_path.glob("profile/plugins/profile/*/*.xplane.pb"))
    assert outcome(tmp_path) == expected


@pytest.mark.slow
def test_wandb_resumes_one_run_and_gets_no_code_or_environment(job, tmp_path, monkeypatch):
    places = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    for name, value in (places | offline | {"HF_TOKEN": "hf_planted"}).items():
        monkeypatch.setenv(name, value)
    folder = tmp_path / "run"
    stop(job, folder, 6, wandb="project")
    launch(job, folder, wandb="project")
    sys.modules["wandb"].teardown()
    sent = list(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in sent} == {f"run-{json.loads((folder / 'wandb.json').read_text())['id']}.wandb"}
    content = b"".join(path.read_bytes() for path in sent)
    assert repr(RunFolder(folder).last_metrics()["validation_loss"]).encode() in content
    assert not any(text.encode() in content for text in ("hf_planted", sys.executable, "pytest/__main__", "bin/pytest"))
    assert not list(folder.glob("wandb/offline-run-*/files/*"))


def test_a_missing_extra_is_refused_before_training(job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install 'isoflop\[wandb\]'"):
        launch(replace(job, batch=None), tmp_path, wandb="project")
