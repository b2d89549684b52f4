"""A launcher whose study lies on gs://."""

import subprocess
import sys

import pytest

STUDY = """
from isoflop import arm, study

def get_config():
    config = study(model="modern-micro")
    config.steps, config.seeds, config.arms = 4, [0], {"mlm": arm("mlm")}
    return config
"""


@pytest.mark.slow
def test_runs_go_to_the_bucket_and_logs_stay_here(bucket, toy, tiny, tmp_path):
    (tmp_path / "study.py").write_text(STUDY)
    command = [sys.executable, "-m", "isoflop", "run", "study.py", "--out", "gs://bucket/out", "--launcher", "local"]
    command += ["--throttle", "1", "--corpus", toy / "corpus.txt", *(f"{key}={value}" for key, value in tiny.items())]
    subprocess.run(command, cwd=tmp_path, env=bucket.environment, check=True)
    assert "out/report/report.md" in bucket.objects
    assert sum(name.endswith("/result.json") for name in bucket.objects) == 1
    assert not any("launches" in name for name in bucket.objects)
    (log,) = tmp_path.glob("launches/*/logs/pretrain-1.log")
    assert "pretrain 1 is done" in log.read_text()
