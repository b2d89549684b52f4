"""Reads a corpus as a stream of documents, from plain text, JSON Lines and Parquet."""

import functools
import gzip
import io
import itertools
import json
import logging
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from isoflop.data.caching import remembered
from isoflop.data.hub_corpora import hub_corpus
from isoflop.errors import UserError
from isoflop.files import absolute, as_path, bucket_files, digest, file_digest, is_remote

logger = logging.getLogger(__name__)

Paths = Sequence[str | Path]
Reader = Callable[[Path], Iterator[str]]

TEXT_FIELD = "text"
LONGEST_TEXT_DOCUMENT = 4_000_000  # characters; bounds memory, and is above all but the longest novels
NOTES = {"readme", "license", "licence", "copying", "changelog", "citation"}
BYTES_WORTH_REMEMBERING = 10_000_000
SETTLED_SECONDS = 5  # until then, a second change may get the same time stamp as the first


def find_files(paths: Paths) -> list[Path]:
    """The corpus's files, each once: the paths in the order given, and each folder's files sorted by name."""
    files: dict[Path, Path] = {}
    for source in paths:
        for file in _source_files(source):
            if files.setdefault(absolute(file), file) is not file:
                _warn_once(f"{file} is in the corpus twice, and is read once.")
    if not files:
        raise empty_corpus(paths)
    return list(files.values())


def path_of(source: str | Path) -> Path:
    return as_path(source) if is_remote(source) else Path(source).expanduser()


def read_documents(paths: Paths) -> Iterator[str]:
    """Every document that has text, with "\\n" line ends and no white space around it."""
    found = False
    for file in find_files(paths):
        for document in read_file(file):
            found = True
            yield document
    if not found:
        raise empty_corpus(paths)


def read_file(path: Path) -> Iterator[str]:
    """The documents of one of the files that `find_files` gives."""
    reader = _reader(path)
    assert reader is not None
    empty = 0
    with _reading(path):
        for text in reader(path):
            if document := text.replace("\r\n", "\n").strip():
                yield document
            else:
                empty += 1
    if empty:
        _warn_once(f"{path}: skipped {empty:,} rows with no text.")


def read_lines(path: Path) -> Iterator[str]:
    """The lines of any UTF-8 file, gzip'd or not."""
    with _reading(path), _open_text(path) as file:
        yield from file


def corpus_hash(paths: Paths) -> str:
    """Identifies the files' bytes, order and formats, wherever they lie. Large files are not read again unchanged."""
    files = find_files(paths)

    def compute() -> str:
        return digest([(_format(file), file_digest(file)) for file in files])

    try:
        stamps = [_stamp(file) for file in files]
        is_large = sum(stamp["size"] for stamp in stamps) > BYTES_WORTH_REMEMBERING
        is_settled = max(stamp.get("changed", 0) for stamp in stamps) < time.time_ns() - SETTLED_SECONDS * 1e9
        return remembered(stamps, compute) if is_large and is_settled else compute()
    except OSError as error:
        raise UserError(f"The corpus cannot be read: {error}.") from error


def require_unchanged(paths: Paths, known_hash: str) -> None:
    if corpus_hash(paths) != known_hash:
        names = ", ".join(map(str, paths))
        raise UserError(f"The corpus {names} changed while it was being read. Run again when it is complete.")


def empty_corpus(paths: Paths) -> UserError:
    names = ", ".join(map(str, paths)) or "an empty list of paths"
    return UserError(f"The corpus is empty: there is no text in {names}. {_FORMATS}")


def _source_files(source: str | Path) -> Iterable[Path]:
    if on_hub := hub_corpus(source):
        return on_hub.files()
    path = path_of(source)
    if path.is_dir():
        return _folder_files(path)
    if not path.exists():
        before = str(source).rpartition(":")[0]
        hint = " Only --corpus takes a weight, which is a plain number, as in wiki/:0.7."
        raise UserError(f"The corpus path {path} does not exist.{hint if before and path_of(before).exists() else ''}")
    if _reader(path) is None:
        raise UserError(f"{path} is not in a format for corpora. {_FORMATS}")
    return [path]


def _stamp(file: Path) -> dict[str, Any]:
    """What changes whenever the file does. A program can put back the time of modification, but not of change."""
    if is_remote(file):
        info = bucket_files().info(str(file))
        return {"path": str(file)} | {key: info.get(key) for key in ("size", "generation", "md5Hash", "crc32c")}
    status = file.stat()
    times = {"modified": status.st_mtime_ns, "changed": status.st_ctime_ns}
    return {"path": str(file.absolute()), "size": status.st_size, "inode": status.st_ino, **times}


def _folder_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            _warn_once(f"Skipped {path}: it is hidden.")
        elif path.is_dir():
            yield from _folder_files(path)
        elif path.name.lower().split(".")[0] in NOTES:
            _warn_once(f"Skipped {path}: it looks like a note about the corpus. Name it as a path to read it.")
        elif not _format(path) or _reader(path) is None:
            _warn_once(f"Skipped {path}: its suffix is not that of a corpus format.")
        else:
            yield path


def _read_text(path: Path) -> Iterator[str]:
    """Blank lines separate documents. Where none does, every line is a document."""
    with _open_text(path) as file:
        runs = (has_text for has_text, _ in itertools.groupby(file, _has_text) if has_text)
        has_separators = len(list(itertools.islice(runs, 2))) == 2
    with _open_text(path) as file:
        if not has_separators:
            yield from filter(_has_text, file)
            return
        for has_text, lines in itertools.groupby(file, _has_text):
            if has_text:
                yield from _join_lines(lines, path)


def _has_text(line: str) -> bool:
    return not line.isspace()


def _join_lines(lines: Iterable[str], path: Path) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for line in lines:
        if size > LONGEST_TEXT_DOCUMENT:
            _warn_once(f"{path}: documents of over {LONGEST_TEXT_DOCUMENT:,} characters are cut at a line's end.")
            yield "".join(held)
            held, size = [], 0
        held.append(line)
        size += len(line)
    yield "".join(held)


def _read_json_lines(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if line.isspace():
                continue
            place = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{place}: broken JSON ({error.msg}). Each line must be one whole object.") from error
            if not isinstance(record, dict):
                raise UserError(f'{place}: not a JSON object. Each line must be like {{"{TEXT_FIELD}": "..."}}.')
            yield _as_text(record[_text_field(record, place)], place)


def _read_parquet(path: Path) -> Iterator[str]:
    import pyarrow.parquet  # slow to import, and most corpora do without it

    try:
        with _open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            field = _text_field(table.schema_arrow.names, str(path))
            batches = table.iter_batches(batch_size=256, columns=[field])
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for number, value in enumerate(values, start=1):
                yield _as_text(value, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from error


def _text_field(fields: Iterable[str], place: str) -> str:
    if TEXT_FIELD in fields:
        return TEXT_FIELD
    for field in fields:
        if field.strip().lower() == TEXT_FIELD:
            return field
    there = ", ".join(fields) or "none"
    raise UserError(f"{place}: no '{TEXT_FIELD}' field. Its fields are: {there}. Rename the one that holds the text.")


def _as_text(value: Any, place: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(f"{place}: '{TEXT_FIELD}' must be a string, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:  # JSON can spell half an emoji, which no tokenizer takes
        half = ascii(value[error.start])
        raise UserError(f"{place}: the text holds {half}, which is half a character. Remove it.") from error
    return value


_READERS: dict[str, Reader] = {
    "": _read_text,
    ".txt": _read_text,
    ".text": _read_text,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json_lines,
    ".parquet": _read_parquet,
    ".pq": _read_parquet,
}
_FORMATS = "Use plain text (.txt), JSON Lines (.jsonl) or Parquet (.parquet), with or without .gz."


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _format(path: Path) -> str:
    return (path.with_suffix("") if _is_gzip(path) else path).suffix.lower()


def _reader(path: Path) -> Reader | None:
    return _READERS.get(_format(path))


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file, mode="rb") if _is_gzip(path) else file


@contextmanager
def _open_text(path: Path, errors: str = "strict") -> Iterator[IO[str]]:
    with _open_bytes(path) as file, io.TextIOWrapper(file, encoding="utf-8-sig", errors=errors) as text:
        yield text


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{_undecodable_place(path)}: not UTF-8 text. Save the file as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}. Is it damaged, or only partly copied?") from error


def _undecodable_place(path: Path) -> str:
    """Text is decoded in blocks, so the error itself does not know its line."""
    with _open_text(path, errors="surrogateescape") as file:
        numbers = (number for number, line in enumerate(file, start=1) if re.search("[\udc80-\udcff]", line))
        return f"{path}, line {next(numbers, 1)}"


@functools.cache
def _warn_once(message: str) -> None:
    """One command goes over a corpus several times, and each pass finds the same things."""
    logger.warning(message)
