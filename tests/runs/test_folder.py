import errno
import fcntl
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from isoflop.errors import Busy, UserError
from isoflop.files import new_folder, undone_on_mistake, write_json
from isoflop.runs import lease, log
from isoflop.runs.folder import RunFolder

CONFIG = {"steps": 3}


@pytest.fixture
def without_locks(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.02)


def test_one_claim_at_a_time(tmp_path):
    run = RunFolder(tmp_path / "run")
    with run.claim(CONFIG):
        assert run.is_running()
        with pytest.raises(Busy, match="Another process"), RunFolder(run.path).claim(CONFIG):
            pass
    assert not run.is_running()


def test_one_claim_at_a_time_on_a_disk_without_locks(tmp_path, without_locks):
    test_one_claim_at_a_time(tmp_path)


def test_of_simultaneous_launches_one_wins_and_keeps_its_config(tmp_path):
    start, end = threading.Barrier(4), threading.Barrier(4)

    def launch(steps):
        start.wait()
        try:
            with RunFolder(tmp_path).claim({"steps": steps}):
                end.wait()
                return [steps]
        except UserError:
            end.wait()
            return []

    with ThreadPoolExecutor(4) as pool:
        winners = [steps for outcome in pool.map(launch, range(4)) for steps in outcome]
    assert winners == [RunFolder(tmp_path).config()["steps"]]


def test_a_dead_process_of_this_machine_does_not_block(tmp_path):
    (tmp_path / ".lock").touch()
    (tmp_path / ".lock-1").write_bytes(lease._machine())
    assert not RunFolder(tmp_path).is_running()
    with RunFolder(tmp_path).claim(CONFIG):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {".lock", "config.json"}


def test_another_machines_lease_holds_until_it_expires(tmp_path):
    (tmp_path / ".lock-1").write_text("elsewhere")
    assert RunFolder(tmp_path).is_running()
    renewed = time.time() - lease.EXPIRY_SECONDS + 0.3
    os.utime(tmp_path / ".lock-1", (renewed, renewed))
    with RunFolder(tmp_path).claim(CONFIG):
        assert time.time() >= renewed + lease.EXPIRY_SECONDS


def test_a_process_that_lost_its_lease_writes_no_more(tmp_path, monkeypatch):
    run = RunFolder(tmp_path)
    with run.claim(CONFIG):
        (tmp_path / ".lock-2").write_text("elsewhere")
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
        with pytest.raises(Busy, match="taken over"):
            run.write("result.json", {})
    assert run.result() is None and (tmp_path / ".lock-2").exists()


def test_a_half_written_config_is_removed(tmp_path):
    (tmp_path / ".config.json.4242").write_text("{")
    with RunFolder(tmp_path).claim(CONFIG):
        assert RunFolder(tmp_path).config() == CONFIG
    assert not (tmp_path / ".config.json.4242").exists()


@pytest.mark.parametrize("seed", range(8))
def test_a_log_is_rewound_to_any_step_whatever_a_crash_left(tmp_path, monkeypatch, seed):
    generator, run = random.Random(seed), RunFolder(tmp_path)
    monkeypatch.setattr(log, "BLOCK_BYTES", generator.randint(1, 80))
    rows = [{"step": 2 * step, "text": "x" * generator.randrange(60)} for step in range(1, 30)]
    for row in rows:
        run.log.append(row)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(generator.choice([b"", b'{"ste', b'{"step": 99}', b"\0" * 50 + b"}\n"]))
    assert (run.log.first(), run.log.last(5), run.log.last(99)) == (rows[0], rows[-5:], rows)
    for step in (70, generator.randrange(60), 0):
        run.log.rewind(step)
        run.log.append({"step": 99})
        assert run.metrics() == [*rows[: step // 2], {"step": 99}]


def test_a_killed_builders_scratch_is_removed_and_a_live_ones_kept(tmp_path):
    (tmp_path / ".store.0123abcd" / "partial").mkdir(parents=True)
    (tmp_path / ".store.0123abcd" / ".lock").touch()
    with new_folder(tmp_path / "store") as first:
        (first / "tokens").write_text("same")
        with new_folder(tmp_path / "store") as second:
            (second / "tokens").write_text("same")
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")] == ["store", "store/tokens"]


def test_the_loser_of_a_race_never_overwrites(tmp_path):
    with pytest.raises(UserError, match="other files"), new_folder(tmp_path / "store") as first:
        (first / "tokens").write_text("first")
        with new_folder(tmp_path / "store") as second:
            (second / "tokens").write_text("second")
    assert (tmp_path / "store" / "tokens").read_text() == "second"


def test_a_refused_launch_leaves_the_data_of_the_one_that_runs(tmp_path):
    with pytest.raises(Busy), undone_on_mistake(tmp_path):
        (tmp_path / "store").mkdir()
        raise Busy
    assert (tmp_path / "store").exists()


@pytest.mark.parametrize("other", ["none", "has ended", "goes on"])
def test_a_mistake_is_undone_unless_another_launch_shares_the_data(tmp_path, other):
    cache = tmp_path / "out" / "data"
    with ExitStack() as healthy, pytest.raises(UserError), undone_on_mistake(cache):
        if other != "none":
            healthy.enter_context(undone_on_mistake(cache))
        (cache / "store").mkdir()
        if other == "has ended":
            healthy.close()
        raise UserError
    assert [path.name for path in tmp_path.rglob("*")] == ([] if other == "none" else ["out", "data", "store"])


def test_a_failed_write_leaves_the_old_record(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_json(tmp_path / "config.json", CONFIG)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"config\.json'"):
        write_json(tmp_path / "config.json", {})
    assert RunFolder(tmp_path).config() == CONFIG and len(list(tmp_path.iterdir())) == 1
