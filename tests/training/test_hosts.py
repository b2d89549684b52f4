"""Two processes with two devices each, joined on loopback, against one device."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import jax
import numpy as np
import pytest

import isoflop
from isoflop.errors import UserError
from isoflop.runs.folder import RunFolder
from isoflop.training.hosts import _own_gpus, join

MODELS = {"mlm": "modern-micro", "rtd": "modern-micro", "span_corruption": "t5-tiny", "causal_lm": "llama-tiny"}
# With a large epsilon, Adam's update follows the gradient's size, and does not magnify its rounding.
SETTINGS = {"steps": 6, "validations": 1, "validation_batches": 1, "optimizer.epsilon": 0.1, "unroll": False}
SETTINGS |= {"optimizer.learning_rate": 0.05, "log_every": 2}
STUDY = """
from isoflop import arm, study

def get_config():
    config = study(model="modern-micro")
    config.arms = {"mlm": arm("mlm")}
    return config
"""
HOST = """
import json, sys, isoflop
for arguments in json.loads(sys.argv[1]):
    (isoflop.run if arguments[0].endswith(".py") else isoflop.pretrain)(*arguments)
"""


@pytest.fixture(scope="module")
def call(toy, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    isoflop.train_tokenizer([toy / "corpus.txt"], "wordpiece", 200, folder / "tokenizer", True)
    isoflop.prepare([toy / "corpus.txt"], folder / "tokenizer", folder / "store")

    def call(objective, out, **overrides):
        settings = tiny | SETTINGS | {"devices": None} | overrides
        return MODELS[objective], objective, str(folder / "store"), str(out), settings

    return call


@contextmanager
def two_hosts(calls):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"ISOFLOP_HOSTS": "2", "ISOFLOP_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}"}
    environment = os.environ | meeting | {"JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", HOST, json.dumps(calls)]
    processes = [subprocess.Popen(command, env=environment | {"ISOFLOP_HOST": str(host)}) for host in range(2)]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_on_two_hosts(calls):
    with two_hosts(calls) as processes:
        assert [process.wait(1200) for process in processes] == [0, 0]


def weights(folder):
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(isoflop.load(folder).parameters)])


def losses(folder):
    return [(row["step"], row["loss"]) for row in RunFolder(folder).metrics()]


@pytest.mark.slow
def test_two_hosts_match_one_device(call, tmp_path):
    cases = [(objective, fsdp) for objective in MODELS for fsdp in (1, 4)]
    run_on_two_hosts([call(objective, tmp_path / f"{objective}{fsdp}", fsdp=fsdp) for objective, fsdp in cases])
    for objective, fsdp in cases:
        expected = isoflop.pretrain(*call(objective, tmp_path / objective, devices=1))
        run = RunFolder(tmp_path / f"{objective}{fsdp}")
        assert (len(run.provenance()["devices"]), run.provenance()["fsdp"]) == (4, fsdp)
        assert run.result()["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)
        np.testing.assert_allclose(losses(run.path), losses(tmp_path / objective), rtol=1e-5)
        np.testing.assert_allclose(weights(run.path), weights(tmp_path / objective), atol=1e-5)


@pytest.mark.slow
def test_a_relaunch_after_one_host_died_gives_the_same_result(call, tmp_path):
    settings = {"fsdp": 4, "steps": 60, "log_every": 5}
    killed = call("rtd", tmp_path / "killed", checkpoint_minutes=0, **settings)
    with two_hosts([killed]) as (first, second):
        while len(RunFolder(tmp_path / "killed").metrics()) < 4:
            assert first.poll() is None
            time.sleep(0.02)
        second.kill()
        assert first.wait(300) != 0  # the survivor does not hang
    run_on_two_hosts([killed, call("rtd", tmp_path / "whole", **settings)])
    assert RunFolder(tmp_path / "killed").provenance()["legs"][-1]["step"] > 0
    assert losses(tmp_path / "killed") == losses(tmp_path / "whole")
    np.testing.assert_array_equal(weights(tmp_path / "killed"), weights(tmp_path / "whole"))


@pytest.mark.slow
def test_a_whole_study_on_two_hosts_scores_as_on_one_device(call, toy, tmp_path):
    (tmp_path / "study.py").write_text(STUDY)
    _, _, store, _, settings = call("mlm", tmp_path)
    settings |= {"seeds": [0], "finetune.batch": 6, "finetune.steps": 20, "finetune.length": 16}  # 6 rows on 4 devices

    def study(name, **more):
        return str(tmp_path / "study.py"), str(tmp_path / name), settings | more, [store], [str(toy / "tasks/STS-B")]

    def scores(name):
        with (tmp_path / name / "report/results.csv").open() as file:
            return {(row["arm"], row["metric"]): float(row["value"]) for row in csv.DictReader(file)}

    run_on_two_hosts([study("pod", fsdp=4)])
    isoflop.run(*study("alone", devices=1))
    assert len(scores("pod")) == 4 and scores("pod") == pytest.approx(scores("alone"), abs=0.01)


@pytest.mark.parametrize("given", [(2, None, None), (2, 2, "127.0.0.1:1"), (None, None, "127.0.0.1:1")])
def test_half_given_hosts_are_refused(given):
    with pytest.raises(UserError, match="hosts=N, host=I"):
        join(None, *given)


@pytest.mark.parametrize(
    ("visible", "tasks", "local", "expected"),
    [("0,1,2,3", "1(x2)", 0, [0, 1, 2, 3]), ("0,1,2,3", "2(x8)", 1, [2, 3]), ("5", "8", 5, [0])],
)
def test_slurm_tasks_share_a_nodes_gpus(monkeypatch, visible, tasks, local, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", tasks)
    monkeypatch.setenv("SLURM_LOCALID", str(local))
    assert _own_gpus() == expected
