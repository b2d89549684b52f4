"""gs://, in processes of their own, since the clients read their address only once."""

import json
import subprocess
import sys

import pytest

FILES = """
import os, time
import pytest
from isoflop.errors import Busy, UserError
from isoflop.files import as_path, is_whole, local_copy, new_folder, remove, undone_on_mistake, write_bytes
from isoflop.runs import lease, log
from isoflop.runs.folder import RunFolder

store = as_path("gs://bucket/data/1")
for name in (".uploading", "stale"):  # as a killed upload leaves them
    write_bytes(store / name, b"")
assert not is_whole(store)
with new_folder(store) as partial:
    (partial / "inner").mkdir()
    for name in ("manifest.json", "inner/tokens"):
        (partial / name).write_text(name)
copy = local_copy(store)
assert is_whole(store) and sorted(os.listdir(copy)) == ["inner", "manifest.json"]
assert (copy / "inner/tokens").read_text() == "inner/tokens" and local_copy(store) == copy
write_bytes(store / "inner/tokens", b"INNER/TOKENS")
assert local_copy(store) != copy
with pytest.raises(UserError, match="other files"), undone_on_mistake(store.parent):
    write_bytes(store.parent / "10/file", b"")
    new_folder(store).__enter__()
assert [path.name for path in store.parent.iterdir()] == ["1"]
write_bytes(store.parent / "10/file", b"")
remove(store)
assert [path.name for path in store.parent.iterdir()] == ["10"]

lease.RENEWAL_SECONDS, log.SECONDS_BETWEEN_UPLOADS = 0.1, -1
run, other = RunFolder("gs://bucket/run"), RunFolder("gs://bucket/run")
with run.claim({}):
    assert other.is_running()
    with pytest.raises(Busy), other.claim({}):
        pass
    for step in range(10, 20):
        run.log.append({"step": step})
    run.log.rewind(11)
    assert other.metrics() == [{"step": 10}, {"step": 11}] == [other.log.first(), other.last_metrics()]
assert not other.is_running()
write_bytes(run.path / ".lock-7", b"a process that died")
lease.EXPIRY_SECONDS = 1
with other.claim({}):
    assert not (run.path / ".lock-7").exists()
"""

STUDY = """
import json, signal, sys
import jax, numpy as np
import isoflop
from isoflop.cli.main import main
from isoflop.runs.folder import RunFolder
from isoflop.studies.manifest import read_manifest
from isoflop.files import as_path
from isoflop.training.trainer import Trainer

local, arguments = sys.argv[1], ["run", *sys.argv[2:]]
original = Trainer.step

def step(self, state, batch, clock):
    if clock.step == 6:
        Trainer.step = original
        signal.raise_signal(signal.SIGTERM)
    return original(self, state, batch, clock)

Trainer.step = step
assert main([*arguments, "--out", "gs://bucket/study", "tensorboard=true"]) == 143
assert [run.state for run in isoflop.status("gs://bucket/study")] == ["finished", "interrupted"]
found = []
for out in ("gs://bucket/study", local):
    assert main([*arguments, "--out", out]) == main(["status", out]) == main(["report", out]) == 0
    run = RunFolder(as_path(out) / read_manifest(as_path(out)).cells[-1].folder)
    rows = [(row["step"], row["loss"]) for row in run.metrics()]
    weights = jax.tree.map(np.ndarray.tobytes, isoflop.load(str(run.path)).parameters)
    found.append((rows, weights, [row.state for row in isoflop.status(out)]))
    assert len(run.provenance()["legs"]) == (1 if out == local else 2)
assert found[0] == found[1]
"""


def test_files_leases_and_logs(bucket):
    subprocess.run([sys.executable, "-c", FILES], env=bucket.environment, check=True)
    names = [name for name, _ in bucket.uploaded]
    assert names.index("data/1/inner/tokens") < names.index("data/1/manifest.json")
    row = len(json.dumps({"step": 10})) + 1
    assert [size for name, size in bucket.uploaded if "metrics" in name] == [*10 * [row], 2 * row]


@pytest.mark.slow
def test_a_study_stops_resumes_and_equals_a_local_one(bucket, toy, tiny, tmp_path):
    (tmp_path / "study.py").write_text(
        "from isoflop.studies.definition import arm, study\n"
        "def get_config():\n"
        "    config = study('modern-micro')\n"
        "    config.arms, config.seeds = {'mlm': arm('mlm')}, [0]\n"
        "    return config\n"
    )
    settings = tiny | {"steps": 12, "finetune.steps": 4, "log_every": 4, "validations": 1, "checkpoint_minutes": 0}
    arguments = [tmp_path / "study.py", "--corpus", toy / "corpus.txt", "--tasks", toy / "tasks/mood"]
    arguments += [f"{key}={value}" for key, value in settings.items()]
    (work := tmp_path / "work").mkdir()
    command = [sys.executable, "-c", STUDY, tmp_path / "local", *arguments]
    subprocess.run(command, env=bucket.environment, cwd=work, check=True)
    assert not list(work.iterdir())
    assert any("/tensorboard/events" in name and b"loss" in content for name, (_, content) in bucket.objects.items())
    assert {f"study/report/{path.name}" for path in (tmp_path / "local/report").iterdir()} <= bucket.objects.keys()
    assert not [name for name in bucket.objects if "/." in name and "/checkpoints/final/" not in name]
