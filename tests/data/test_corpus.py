import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from isoflop.data import documents as documents_module
from isoflop.data import store as store_module
from isoflop.data.documents import corpus_hash
from isoflop.data.store import prepare
from isoflop.data.tokenizer_training import KINDS
from isoflop.errors import UserError
from isoflop.files import file_digest
from isoflop.training.corpus import Corpus, TokenizerConfig, missing_sources, weighted_parts

# Its second argument is the batch after which it kills itself, if it is the one that tokenises.
PREPARING = """
import itertools, os, signal, sys
from isoflop.data import encoding, store
from isoflop.training.corpus import Corpus, TokenizerConfig

def encode_and_die(*arguments):
    for number, batch in enumerate(encoding.encode_documents(*arguments)):
        yield batch
        if number == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)

encoding.BATCH_CHARACTERS, store.encode_documents = 5_000, encode_and_die
corpus = Corpus(["a.txt:0.7", "b.txt:0.3"], sys.argv[1])
print(corpus.store(corpus.tokenizer(TokenizerConfig(kind=sys.argv[3]), 400)).hash)
"""


@pytest.fixture(autouse=True)
def texts(documents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    Path("a.txt").write_text("\n".join(documents[:200]))
    Path("b.txt").write_text("\n".join(documents[200:]) + "\nЖук жужжит")


def made(sources, cache="cache", kind="wordpiece"):
    corpus = Corpus(sources, cache)
    return corpus.store(corpus.tokenizer(TokenizerConfig(kind=kind), 400))


def launch(cache, last_batch=-1, kind="wordpiece", **environment):
    command = [sys.executable, "-c", PREPARING, cache, str(last_batch), kind]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)


def test_weights_are_read_from_the_end_unless_the_path_exists_as_written():
    assert weighted_parts(["a.txt:0.7", "b.txt:3e-1"]) == [(["a.txt"], 0.7), (["b.txt"], 0.3)]
    Path("12:30").mkdir()
    assert weighted_parts(["12:30", "a.txt"]) == [(["12:30", "a.txt"], 1)]
    assert weighted_parts("12:30:2") == [(["12:30"], 2)]
    assert missing_sources(["a.txt:1", "c.txt:1", "hf://datasets/org/name:1"]) == ["c.txt"]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "No corpus"),
        (["a.txt:1", "b.txt"], "b.txt has no weight"),
        (["a.txt:1", "b.txt:-1"], "from 0 up"),
        ({"a.txt": 1, "b.txt": float("nan")}, "from 0 up"),
        ({"a.txt": "1"}, "must be a number"),
        (["a.txt:0", "b.txt:0"], "Every weight"),
        (["a.txt:1", "./a.txt:2"], "twice"),
        (["a.txt:70%", "b.txt:30%"], "a plain number"),
        (["a.txt:1", "c.txt:1"], "c.txt does not exist"),
        ([".:1"], "lies in the corpus"),
    ],
)
def test_mistakes(sources, message):
    with pytest.raises(UserError, match=message):
        Corpus(sources, "cache")


def test_other_weights_use_the_same_tokenizer_and_stores():
    mixed = made({"a.txt": 0.7, "b.txt": 0.3})
    assert "[UNK]" not in mixed.tokenizer.pieces(mixed.tokenizer.encode(["жук"])[0])
    written = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*")}
    assert made(["b.txt:3", "a.txt:7"]).hash == mixed.hash != made(["a.txt:3", "b.txt:7"]).hash
    assert made(["a.txt:1", "b.txt:0"]).hash in mixed.manifest["stores"]
    assert written == {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*")}


def test_a_store_is_a_part_like_its_text(tokenizer):
    prepare(["a.txt"], tokenizer, "store")
    assert made(["store:1", "b.txt:1"]).hash == Corpus(["a.txt:1", "b.txt:1"], "cache").store(tokenizer).hash
    with pytest.raises(UserError, match="Give each a weight"):
        Corpus(["store", "b.txt"], "cache")


def test_an_epoch_of_a_mixture_ends_with_its_scarcest_part(tokenizer):
    alone = Corpus("b.txt", "cache").store(tokenizer).tokens("train")
    assert Corpus(["a.txt:1", "b.txt:3"], "cache").estimate_tokens(tokenizer) == pytest.approx(alone / 0.75, rel=0.05)


def test_an_unchanged_corpus_is_hashed_once_and_a_changed_one_never_passes_for_it(monkeypatch):
    read = []
    monkeypatch.setattr(documents_module, "file_digest", lambda file: read.append(file) or file_digest(file))
    monkeypatch.setattr(documents_module, "BYTES_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(documents_module, "SETTLED_SECONDS", 10**6)
    before, status = corpus_hash(["a.txt"]), Path("a.txt").stat()
    assert corpus_hash(["a.txt"]) == before and len(read) == 2
    time.sleep(0.05)
    monkeypatch.setattr(documents_module, "SETTLED_SECONDS", 0)
    assert corpus_hash(["a.txt"]) == corpus_hash(["a.txt"]) == before and len(read) == 3
    Path("a.txt").write_text(Path("a.txt").read_text()[::-1])
    os.utime("a.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert corpus_hash(["a.txt"]) != before


@pytest.mark.parametrize("change", [str.upper, lambda text: f"{text}\n{text}"], ids=["edited", "grown"])
def test_a_corpus_that_changes_while_it_is_read_is_not_stored(change, tokenizer, monkeypatch):
    def encode(*arguments, encode=store_module.encode_documents):
        Path("a.txt").write_text(change(Path("a.txt").read_text()))
        return encode(*arguments)

    monkeypatch.setattr(store_module, "encode_documents", encode)
    with pytest.raises(UserError, match="changed while it was being read"):
        Corpus("a.txt", "cache").store(tokenizer)
    assert not list(Path("cache").iterdir())


def test_killed_and_simultaneous_launches_end_with_one_whole_store_and_no_scratch():
    assert launch("cache", last_batch=2).communicate()[0] == ""
    assert list(Path("cache").glob(".store-*/partial/train.tokens.bin"))
    outputs = {process.communicate()[0].strip() for process in [launch("cache") for _ in range(3)]}
    assert outputs == {made(["a.txt:0.7", "b.txt:0.3"], "alone").hash}
    contents = [
        {file.relative_to(cache): file.is_dir() or file_digest(file) for file in Path(cache).rglob("*")}
        for cache in ("cache", "alone")
    ]
    assert contents[0] == contents[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_processes_that_share_nothing_make_the_same_store(kind):
    """On gs:// nobody waits for anybody, so this is what keeps machines alike."""
    launched = [launch(f"cache{count}", kind=kind, PYTHONHASHSEED=count, RAYON_NUM_THREADS=count) for count in "15"]
    assert {process.communicate()[0].strip() for process in launched} == {made(["a.txt:7", "b.txt:3"], kind=kind).hash}


@pytest.mark.slow
def test_kills_at_random_moments():
    started = time.monotonic()
    expected = launch("alone").communicate()[0]
    seconds, generator = time.monotonic() - started, random.Random(0)
    for attempt in range(5):
        victim, survivor = launch(f"cache{attempt}"), launch(f"cache{attempt}")
        time.sleep(seconds * generator.uniform(0.5, 1.1))
        victim.kill()
        victim.communicate()
        assert survivor.communicate()[0] == expected
        assert not list(Path(f"cache{attempt}").glob(".*/partial/*"))
