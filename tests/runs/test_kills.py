"""Real processes, stopped by real signals."""

import multiprocessing
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import jax
import numpy as np
import pytest

import isoflop
from isoflop.cli.main import main
from isoflop.runs.folder import RunFolder

pytestmark = pytest.mark.slow

STUDY = """
from isoflop.studies.definition import arm, study

def get_config():
    config = study("modern-micro")
    config.arms, config.seeds = {"mlm": arm("mlm")}, [0]
    return config
"""


@pytest.fixture(scope="module")
def launch(toy, tiny, tmp_path_factory):
    """Starts the study in a fork of a process that has imported the libraries, and not started JAX."""
    (study := tmp_path_factory.mktemp("study") / "study.py").write_text(STUDY)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["isoflop.cli.main", "isoflop.studies.running"])
    settings = tiny | {"steps": 120, "finetune.steps": 60, "log_every": 4, "checkpoint_minutes": 0, "validations": 7}
    arguments = ["run", study, "--corpus", toy / "corpus.txt", "--tasks", toy / "tasks/mood"]
    arguments += [f"{key}={value}" for key, value in settings.items()]
    processes = []

    def start(out):
        processes.append(context.Process(target=main, args=([*map(str, arguments), "--out", str(out)],)))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


@pytest.fixture(scope="module")
def whole(launch, tmp_path_factory):
    launch(out := tmp_path_factory.mktemp("whole")).join()
    return out


def outcome(out):
    """The rows, scores and weights of each run."""
    found = {}
    for run in (RunFolder(path.parent) for path in out.rglob("result.json")):
        rows = [{key: row[key] for key in row if "second" not in key} for row in run.metrics()]
        weights = isoflop.load(run.path).parameters if (run.checkpoints / "final").exists() else {}
        found[run.path.relative_to(out)] = rows, run.result()["metrics"], jax.tree.map(np.ndarray.tobytes, weights)
    assert found
    return found


def present(out, *patterns):
    with suppress(FileNotFoundError):
        return {path for pattern in patterns for path in out.glob(pattern)}
    return set()


def in_runs(out, name):
    return present(out, f"runs/*/{name}", f"runs/*/finetunes/*/{name}")


def row_counts(out):
    return {path: path.read_bytes().count(b"\n") for path in in_runs(out, "metrics.jsonl")}


def test_thirty_kills_change_nothing(launch, whole, tmp_path):
    generator, hits = random.Random(0), Counter()

    def wait_until(happened):
        while not happened():
            assert process.is_alive()
            time.sleep(0.002)

    def kill():
        process.kill()
        process.join()
        assert process.exitcode == -9
        unfinished = [str(path) for path in row_counts(tmp_path) if not path.with_name("result.json").exists()]
        hits["tokenising"] += not (tmp_path / "study.json").exists()
        hits["saving"] += bool(in_runs(tmp_path, "checkpoints/*/*-tmp*"))
        hits["fine-tuning"] += any("finetunes" in path for path in unfinished)
        hits["pre-training"] += any("finetunes" not in path for path in unfinished)

    for name in ("tokenizer", "tokenizer", "store", "store"):
        process, before = launch(tmp_path), present(tmp_path, f"data/*{name}*")
        wait_until(lambda: present(tmp_path, f"data/*{name}*", "study.json", "runs/*/.lock") - before)  # noqa: B023
        kill()
    for rows in sorted(generator.sample(range(1, sum(row_counts(whole).values()) - 3), 26)):
        process, before = launch(tmp_path), row_counts(tmp_path)
        wait_until(lambda: (now := row_counts(tmp_path)) != before and sum(now.values()) >= rows)  # noqa: B023
        time.sleep(generator.choice([0, 0.05]) * generator.random())
        kill()
    launch(tmp_path).join()

    print(hits)
    assert min(hits.values()) >= 2
    assert outcome(tmp_path) == outcome(whole)
    assert layout(tmp_path) == layout(whole)


def layout(out):
    """Every file's path, apart from those that Orbax names at random."""
    paths = [path.relative_to(out) for path in out.rglob("*") if path.is_file()]
    return {path for path in paths if path.parent.name != "d"}


def test_a_double_launch_trains_each_run_once(launch, whole, tmp_path):
    for process in [launch(tmp_path), launch(tmp_path)]:
        process.join()
    assert outcome(tmp_path) == outcome(whole)
    assert {len(RunFolder(path.parent).provenance()["legs"]) for path in tmp_path.rglob("result.json")} == {1}


def test_sigterm_to_one_host_saves_and_stops_both(toy, tiny, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        settings = tiny | {"hosts": 2, "coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "devices": 2, "fsdp": 2}
    command = [sys.executable, "-m", "isoflop", "pretrain", "--model", "modern-micro", "--objective", "mlm"]
    command += ["--corpus", toy / "corpus.txt", "--out", tmp_path, "steps=1000000"]
    command += [f"{key}={value}" for key, value in settings.items()]
    environment, run = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, RunFolder(tmp_path)
    processes = [subprocess.Popen([*command, f"host={host}"], env=environment) for host in range(2)]
    try:
        while not run.metrics():
            assert processes[0].poll() is None
            time.sleep(0.05)
        processes[1].terminate()
        assert [process.wait(300) for process in processes] == [143, 143]
    finally:
        for process in processes:
            process.kill()
    assert run.saved_steps() == [run.last_metrics()["step"]] and not run.is_running()
    assert (run.checkpoints / str(run.saved_steps()[0]) / "default").is_dir()
