"""The real huggingface_hub, against a stand-in for the Hub on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from isoflop.data import hub_corpora
from isoflop.data.documents import corpus_hash, find_files, read_documents
from isoflop.errors import UserError
from isoflop.training.corpus import Corpus

SHARD = "-00000-of-00001.parquet"
LAYOUTS = {
    "stories": [f"data/train{SHARD}", f"data/validation{SHARD}", f"data/unsupervised{SHARD}", "README.md"],
    "wiki": [f"{language}/{split}{SHARD}" for language in ("de", "en") for split in ("train", "test")],
    "web": ["data/2013/0.parquet", "data/2014/0.parquet", "sample/0.parquet", "sample/1.parquet"],
    "converted": ["default/train/0000.parquet", "default/test/0000.parquet"],
    "exam": [f"test{SHARD}"],
    "lines": ["train.jsonl"],
}


def parquet(*texts):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), sink)
    return sink.getvalue().to_pybytes()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, server = unquote(urlsplit(self.path).path), self.server
        server.requests.append(path)
        match = re.fullmatch(r"(?:/api)?/datasets/org/(\w+)/(revision|tree|resolve)/(\w+)/?(.*)", path)
        if not match or match[1] not in server.commits:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        name, action, revision, rest = match.groups()
        if action == "revision":
            return self.answer(200, json.dumps({"id": f"org/{name}", "sha": [*server.commits[name]][-1]}).encode())
        files = server.commits[name][revision]
        if action == "resolve":
            tag = hashlib.sha256(files[rest]).hexdigest()
            return self.answer(200, files[rest], {"ETag": f'"{tag}"', "X-Repo-Commit": revision})
        inside = [file for file in files if not rest or file.startswith(f"{rest}/")]
        entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": "0"} for file in inside]
        if not entries:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        self.answer(200, json.dumps(entries).encode())

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Each file's one document is its own name."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests = []
    server.commits = {name: {"a" * 40: {file: parquet(file) for file in files}} for name, files in LAYOUTS.items()}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    monkeypatch.chdir(tmp_path)
    hub_corpora._commit.cache_clear()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("org/stories", [f"data/train{SHARD}"]),
        ("hf://datasets/org/stories", [f"data/train{SHARD}"]),
        ("hf://datasets/org/stories/data/*", [f"data/train{SHARD}"]),
        ("hf://datasets/org/stories/data/unsupervised*", [f"data/unsupervised{SHARD}"]),
        (f"hf://datasets/org/stories/data/validation{SHARD}", [f"data/validation{SHARD}"]),
        ("hf://datasets/org/wiki/en/", [f"en/train{SHARD}"]),
        ("hf://datasets/org/wiki/*", [f"de/train{SHARD}", f"en/train{SHARD}"]),
        ("hf://datasets/org/web/sample", ["sample/0.parquet", "sample/1.parquet"]),
        ("hf://datasets/org/web/data/201[4-9]", ["data/2014/0.parquet"]),
        (f"hf://datasets/org/converted@{'a' * 40}", ["default/train/0000.parquet"]),
    ],
)
def test_only_the_named_training_files_are_fetched_and_read(source, files, hub):
    assert list(read_documents([source])) == files
    assert {path.split("a" * 40 + "/")[1] for path in hub.requests if "/resolve/" in path} == set(files)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("org/wiki", "2 configurations: de, en. Choose one, as in hf://datasets/org/wiki/en,"),
        ("org/web", "3 configurations"),
        ("org/exam", "no training split"),
        ("org/lines", "no Parquet files"),
        ("org/typo", "does not exist here, and could not be fetched"),
        ("hf://datasets/org/wiki/fr", "no such folder"),
        ("hf://org/wiki", "Write hf://datasets/org/name"),
    ],
)
def test_mistakes(source, message):
    with pytest.raises(UserError, match=message):
        find_files([source])


def test_too_large_for_the_disk_is_refused_before_fetching(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(UserError, match="Name fewer files"):
        find_files(["org/stories"])
    assert not any("/resolve/" in path for path in hub.requests)


def test_a_path_that_could_be_local_never_reaches_the_hub(hub):
    Path("org").mkdir()
    for source in ("org/stories", "texts/a.txt", Path("other/stories")):
        with pytest.raises(UserError, match="does not exist"):
            find_files([source])
    assert not hub.requests


def test_a_cache_keeps_its_commit_and_needs_no_network(hub, tokenizer, tmp_path):
    before = Corpus(["org/stories"], tmp_path / "study").store(tokenizer)
    Path("copy.parquet").write_bytes(parquet(f"data/train{SHARD}"))
    assert before.manifest["inputs"]["corpus"] == corpus_hash(["copy.parquet"])

    hub.commits["stories"]["b" * 40] = {f"data/train{SHARD}": parquet("revised")}
    hub_corpora._commit.cache_clear()
    hub.requests.clear()
    assert Corpus(["hf://datasets/org/stories:1"], tmp_path / "study").store(tokenizer).hash == before.hash
    assert not hub.requests
    assert Corpus(["org/stories"], tmp_path / "new study").store(tokenizer).hash != before.hash
