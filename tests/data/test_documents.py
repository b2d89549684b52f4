import gzip
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from isoflop.data import documents as documents_module
from isoflop.data.documents import corpus_hash, find_files, read_documents
from isoflop.errors import UserError

DOCUMENTS = ["Größe\nsecond line", "北京\u2028大学", 'He said "no".']


def parquet(columns):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink)
    return sink.getvalue().to_pybytes()


def json_lines(field, end="\n"):
    return end.join(json.dumps({"id": 1, field: text}, ensure_ascii=False) for text in DOCUMENTS)


FILES = {
    "plain.txt": "\n\n".join(DOCUMENTS).encode(),
    "windows.TXT": ("\n" + "\n \t\n\n".join(DOCUMENTS) + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "plain.jsonl": json_lines("text").encode(),
    "windows.JSONL": json_lines("Text", "\r\n\r\n").encode("utf-8-sig"),
    "c4.json": (json_lines("text") + '\n{"text": null}\n{"text": " "}').encode(),
    "plain.parquet": parquet({"id": [1, 2, 3], "text": DOCUMENTS}),
    "gaps.Parquet": parquet({"TEXT": [None, *DOCUMENTS, ""]}),
}


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return list(read_documents([folder / name]))


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(name, tmp_path):
    assert read(tmp_path, name, FILES[name]) == DOCUMENTS
    assert read(tmp_path, name + ".GZ", gzip.compress(FILES[name])) == DOCUMENTS


def test_without_separators_each_line_is_a_document(tmp_path):
    assert read(tmp_path, "tweets.txt", b"\n\none \ntwo\nthree\n\n") == ["one", "two", "three"]


def test_endless_document_is_cut_between_lines(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(documents_module, "LONGEST_TEXT_DOCUMENT", 10)
    assert read(tmp_path, "a.txt", b"title\n\n" + b"12345\n" * 4) == ["title", "12345\n12345", "12345\n12345"]
    assert "are cut" in caplog.text


def test_no_word_of_random_text_is_lost(tmp_path):
    generator = random.Random(0)
    for _ in range(100):
        text = "x" + "".join(generator.choices(["a", "é", " ", "\n", "\r\n", "\r", "\t", "\x0c"], k=30))
        assert " ".join(read(tmp_path, "a.txt", text.encode())).split() == text.split()


def test_folders_are_read_in_order_and_skipped_files_are_logged(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    skipped = ["README.txt", "LICENSE", ".hidden.txt", "b/picture.png", "b/_SUCCESS"]
    for name in ["c.txt", "b/b.txt", "a.txt", *skipped]:
        (tmp_path / name).write_text(name)
    assert list(read_documents([tmp_path, tmp_path / "a.txt"])) == ["a.txt", "b/b.txt", "c.txt"]
    assert all(name in caplog.text for name in [*skipped, "twice"])
    assert find_files([tmp_path / "README.txt"]) == [tmp_path / "README.txt"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "corpus is empty"),
        ("a.txt", b"fine\n" * 5000 + "Größe".encode("cp1252"), r"a\.txt, line 5001: not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', r"a\.jsonl, line 3: broken JSON"),
        ("a.jsonl", b'["a"]', "line 1: not a JSON object"),
        ("a.jsonl", b'{"id": 1, "body": "a"}', "no 'text' field.*id, body"),
        ("a.jsonl", b'{"text": 7}', "must be a string"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "half a character"),
        ("a.parquet", parquet({"body": ["a"]}), "no 'text' field.*body"),
        ("a.parquet", b"not Parquet at all", "as Parquet"),
        ("a.txt.gz", gzip.compress(b"text " * 100)[:-10], "cannot be read"),
        ("a.txt.gz", b"not gzip", "cannot be read"),
        ("a.csv", b"text\na", "not in a format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_missing_path_and_empty_folder(tmp_path):
    with pytest.raises(UserError, match="nowhere does not exist"):
        find_files([tmp_path / "nowhere"])
    with pytest.raises(UserError, match="corpus is empty"):
        find_files([tmp_path])


def test_hash_follows_content_and_not_location(tmp_path):
    for name, text in {"a.txt": "one", "b.txt": "one", "c.txt": "two"}.items():
        (tmp_path / name).write_text(text)
    assert corpus_hash([tmp_path / "a.txt"]) == corpus_hash([tmp_path / "b.txt"]) != corpus_hash([tmp_path / "c.txt"])


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "count"), [("sample.txt", 237), ("domain/pubmed", 1000), ("domain/tweets/val_text.txt", 2000)]
)
def test_documented_counts(name, count, shared_data):
    assert sum(1 for _ in read_documents([shared_data / name])) == count
