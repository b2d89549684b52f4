from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import tqdm

from isoflop.data.locations import locate
from isoflop.errors import UserError


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A Hub that has one repository, org/model."""

    def fetch(name, **_):
        if "org/model" not in name:
            raise OSError("404")
        return "snapshot"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fetch)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", fetch)


def test_hub_name():
    assert locate("org/model", ["*.json"]) == Path("snapshot")


def test_local_folder_that_looks_like_a_hub_name():
    Path("models/mine").mkdir(parents=True)
    assert locate("models/mine", []) == Path("models/mine")


def test_clash_is_refused_and_the_cure_works():
    Path("org/model").mkdir(parents=True)
    with pytest.raises(UserError, match=r"Write \./org/model"):
        locate("org/model", [])
    assert locate("./org/model", []) == locate(Path("org/model"), []) == Path("org/model")


@pytest.mark.parametrize(("source", "message"), [("bare", "org/name"), ("org/typo", "could not be fetched")])
def test_nothing_there(source, message):
    with pytest.raises(UserError, match=message):
        locate(source, [])


@pytest.mark.parametrize("cached", [False, True])
def test_progress_is_shown_only_for_a_download(cached, monkeypatch, capsys):
    def fetch(name, allow_patterns, local_files_only=False, tqdm_class=None):
        if not local_files_only:
            (tqdm_class or tqdm)(desc="Fetching", total=1).close()
        elif not cached:
            raise FileNotFoundError
        return "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fetch)
    locate("org/model", [])
    assert ("Fetching" in capsys.readouterr().err) != cached
