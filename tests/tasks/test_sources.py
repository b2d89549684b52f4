import pytest

from isoflop.errors import UserError
from isoflop.tasks.sources import load_tasks


def make(folder, *names):
    folder.mkdir(parents=True)
    for name in names or ("train.tsv", "dev.tsv"):
        (folder / name).write_text("sentence\tlabel\na\t0\nb\t1\n" if name.endswith(".tsv") else "a X\nb Y\n\nc X\n")
    return folder


def test_nested_folders_are_sorted_and_others_are_logged(tmp_path, caplog):
    make(tmp_path / "b" / "SST-2")
    make(tmp_path / "a", "train.conll", "dev.conll")
    make(tmp_path / "notes" / "old", "train.log")
    make(tmp_path / ".hidden")
    assert [task.name for task in load_tasks([tmp_path])] == ["a", "sst2"]
    [message] = caplog.messages
    assert str(tmp_path / "notes") in message


def test_sources_keep_their_order_and_a_dot_has_its_folders_name(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path / "zebra"))
    assert [task.name for task in load_tasks([".", make(tmp_path / "ant")])] == ["zebra", "ant"]


def test_duplicate_names(tmp_path):
    with pytest.raises(UserError, match=r"SST-2 and .*sst2 are both called 'sst2'"):
        load_tasks([make(tmp_path / "SST-2"), make(tmp_path / "other" / "sst2")])


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        (["train.tsv"], "missing", "missing does not exist"),
        (["a.tsv", "b.tsv"], "task", "Found no task"),
        (["dev.tsv"], "task", "has no train file"),
        (["train.conll", "a.dev.conll", "valid.conll"], "task", "several dev files: a.dev.conll, valid.conll"),
        (["train.conll.gz", "dev.conll"], "task", "train.conll.gz"),
    ],
)
def test_mistakes(tmp_path, files, source, message):
    make(tmp_path / "task", *files)
    with pytest.raises(UserError, match=message):
        load_tasks([tmp_path / source])
