"""Texts, tokenizers and token stores on gs://, in a process of their own."""

import subprocess
import sys

SCRIPT = """
import sys
from pathlib import Path
import pytest
from isoflop.data.store import open_store, prepare
from isoflop.data.tokenizer import load_tokenizer
from isoflop.errors import UserError
from isoflop.files import UPLOADING, as_path, remove, user_cache, write_bytes
from isoflop.training.corpus import Corpus, TokenizerConfig
import gzip, pyarrow, pyarrow.parquet

texts, scratch = Path(sys.argv[1]).read_bytes(), Path(sys.argv[2]) / "texts"
scratch.mkdir()
(scratch / "a.txt.gz").write_bytes(gzip.compress(texts))
(scratch / "b.txt").write_bytes(texts[:2000])
pyarrow.parquet.write_table(pyarrow.table({"text": ["A fine tale.", "The song ends."]}), scratch / "c.parquet")
for file in scratch.iterdir():
    write_bytes(as_path("gs://bucket/texts") / file.name, file.read_bytes())


def made(sources, cache):
    corpus = Corpus(sources, cache)
    return corpus.store(corpus.tokenizer(TokenizerConfig(), 100))


local = made([scratch], scratch.parent / "data")
assert made(["gs://bucket/texts/"], "gs://bucket/data").hash == local.hash
assert made(["gs://bucket/texts"], "gs://bucket/data").hash == local.hash

store = as_path("gs://bucket/store")
for name in (UPLOADING, "train.tokens.bin"):  # as a killed upload leaves them
    write_bytes(store / name, b"")
copy = prepare([scratch], local.tokenizer, "gs://bucket/store")
assert copy.hash == local.hash and copy.folder.is_relative_to(user_cache())
assert load_tokenizer("gs://bucket/store/tokenizer").hash == local.tokenizer.hash
assert load_tokenizer("gs://bucket/store").hash == local.tokenizer.hash
assert not list(user_cache().glob("downloads/*/*.bin"))
assert made(["gs://bucket/store:2", "gs://bucket/texts/b.txt:1"], scratch.parent / "data").tokens("train")
with pytest.raises(UserError, match="another corpus"):
    prepare([scratch / "b.txt"], local.tokenizer, store)

remove(copy.folder)
write_bytes(store / UPLOADING, b"")  # another machine is uploading the same store
assert open_store(store).hash == local.hash
write_bytes(store / "train.tokens.bin", (store / "train.tokens.bin").read_bytes()[::-1])
assert open_store(store).split("train").tokens.tolist() == local.split("train").tokens.tolist()
remove(copy.folder)
with pytest.raises(UserError, match="gs://bucket/store is damaged"):
    open_store(store)
assert not copy.folder.exists()
"""


def test_stores_on_a_bucket_equal_local_ones_and_are_cached_and_checked(bucket, toy, tmp_path):
    command = [sys.executable, "-c", SCRIPT, toy / "corpus.txt", tmp_path]
    finished = subprocess.run(command, env=bucket.environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    cached = [name for name, _ in bucket.uploaded if name.startswith("data/")]
    assert len(cached) == len(set(cached)) > 0
