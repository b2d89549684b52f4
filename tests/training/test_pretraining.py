import shutil

import jax
import numpy as np
import pytest

import isoflop
from isoflop.errors import UserError
from isoflop.runs.folder import RunFolder
from isoflop.training.trainer import Trainer

SETTINGS = {"steps": 60, "log_every": 10, "validations": 3, "checkpoint_minutes": 0, "optimizer.kind": "muon"}


@pytest.fixture(scope="module")
def pretrain(toy, tiny):
    def call(out, objective="rtd", **overrides):
        return isoflop.pretrain("modern-micro", objective, toy / "corpus.txt", out, tiny | SETTINGS | overrides)

    return call


@pytest.fixture(scope="module")
def finished(pretrain, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    pretrain(out)
    return out


def untimed(folder):
    return [{key: row[key] for key in row if "second" not in key} for row in RunFolder(folder).metrics()]


def test_a_run_learns_and_logs(finished):
    rows = RunFolder(finished).metrics()
    assert [row["step"] for row in rows] == [10, 20, 30, 40, 50, 60]
    assert [row["step"] for row in rows if "validation_loss" in row] == [20, 40, 60]
    assert rows[-1]["mlm_loss"] < rows[0]["mlm_loss"] - 1
    assert {"generator_accuracy", "replaced", "discriminator_precision", "discriminator_recall"} < rows[-1].keys()
    assert (rows[-1]["tokens"], rows[-1]["flops"]) == (60 * 8 * 16, 6 * rows[0]["flops"])


@pytest.mark.parametrize("stop", [5, 35, 59])
def test_resumed_equals_uninterrupted(pretrain, finished, tmp_path, monkeypatch, stop):
    original, seen = Trainer.step, []

    def step(self, state, batch, clock):
        seen.append(clock.step)
        if len(seen) == stop + 1:
            raise KeyboardInterrupt
        return original(self, state, batch, clock)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(KeyboardInterrupt):
        pretrain(tmp_path / "first")
    with pytest.raises(UserError, match="has not finished"):
        isoflop.load(tmp_path / "first")
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    pretrain(moved)
    assert seen[stop + 1] == stop // 10 * 10
    assert untimed(moved) == untimed(finished)
    jax.tree.map(np.testing.assert_array_equal, isoflop.load(moved).parameters, isoflop.load(finished).parameters)


def test_a_finished_run_is_skipped_and_never_overwritten(pretrain, finished):
    result = RunFolder(finished).result()
    assert pretrain(finished) == result
    with pytest.raises(UserError, match=r"optimizer\.learning_rate was .* is now 0\.5"):
        pretrain(finished, **{"optimizer.learning_rate": 0.5})
    before = set(finished.rglob("*"))
    with pytest.raises(UserError, match="other settings"):
        pretrain(finished, **{"tokenizer.lowercase": False})
    assert set(finished.rglob("*")) == before
    assert RunFolder(finished).result() == result


def test_a_diverged_run_stops_and_is_marked(pretrain, tmp_path):
    result = pretrain(tmp_path, **{"optimizer.learning_rate": 1e30})
    assert (result["state"], result["steps"]) == ("diverged", 10)
    with pytest.raises(UserError, match="diverged"):
        isoflop.load(tmp_path)


def test_a_continued_run_starts_from_the_trained_weights(finished, toy, tmp_path):
    overrides = {"steps": 2, "batch": 8, "length": 16, "devices": 1, "optimizer.learning_rate": 1e-7}
    with pytest.raises(UserError, match="do not fit"):
        isoflop.pretrain(finished, "mlm", toy / "corpus.txt", tmp_path, overrides | {"model.layers": 2})
    isoflop.pretrain(finished, "mlm", toy / "corpus.txt", tmp_path, overrides)
    before, after = isoflop.load(finished), isoflop.load(tmp_path)
    assert after.tokenizer.hash == before.tokenizer.hash
    for old, new in zip(*(jax.tree.leaves(model.parameters["backbone"]) for model in (before, after)), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-6)
