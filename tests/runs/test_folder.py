import pytest

from isoflop.errors import UserError
from isoflop.runs.folder import RunFolder


def test_one_claim_at_a_time(tmp_path):
    run = RunFolder(tmp_path / "run")
    with run.claim({"steps": 3}):
        assert run.is_running()
        with pytest.raises(UserError, match="Another process"), RunFolder(run.path).claim({"steps": 3}):
            pass
    assert not run.is_running()


def test_a_half_written_config_does_not_block_the_folder(tmp_path):
    (tmp_path / ".config.json.4242").write_text("{")
    with RunFolder(tmp_path).claim({"steps": 3}):
        assert RunFolder(tmp_path).config() == {"steps": 3}


def test_a_half_written_row_is_ignored_and_then_removed(tmp_path):
    run = RunFolder(tmp_path)
    for step in range(1, 2001):
        run.log({"step": step})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"ste')
    assert run.last_metrics() == {"step": 2000}
    run.rewind_log(2)
    run.log({"step": 3})
    assert run.metrics() == [{"step": 1}, {"step": 2}, {"step": 3}]
