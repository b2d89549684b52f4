"""A table of named columns, from CSV, TSV, JSON Lines, JSON, Parquet or line-aligned files."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from isoflop.errors import UserError
from isoflop.tasks.delimited import read_delimited
from isoflop.tasks.description import TaskSource
from isoflop.tasks.folders import column_of
from isoflop.tasks.lines import each_line, read_text, suffix
from isoflop.tasks.names import column_key
from isoflop.tasks.squad import is_squad, questions

SPACE = re.compile(r"[\s\ufeff]*")
WRAPPER = {"data", "version", "schema"}  # the fields of an object that only holds the list of rows


@dataclass(frozen=True)
class Table:
    path: Path
    header: Sequence[str]
    rows: Sequence[Sequence]  # texts, or any values of JSON and Parquet
    lines: Sequence[int] = ()  # where each row begins, in a file that has lines
    separator: str | None = None

    @property
    def keys(self) -> list[str]:
        return list(map(column_key, self.header))

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}" if self.lines else f"{self.path}, row {row + 1}"

    def listing(self) -> str:
        return "Its columns are: " + ", ".join(repr(name[:40]) for name in self.header) + "."

    def find(self, name: str, flag: str) -> int:
        """The position of a column, given by name or by its number from 1."""
        if name.isdigit() and name not in self.header and 1 <= int(name) <= len(self.header):
            return int(name) - 1
        exact = [index for index, written in enumerate(self.header) if written.lower() == name.lower()]
        found = exact or [index for index, key in enumerate(self.keys) if key == column_key(name)]
        if not found:
            raise UserError(f"{self.path} has no column '{name}'. {self.listing()} Name the right one with {flag}.")
        if len(found) > 1:
            raise UserError(f"{self.path}: the header names '{name}' twice. Rename one, or give its number to {flag}.")
        return found[0]

    def cells(self, column: int) -> list:
        return [row[column] for row in self.rows]

    def texts(self, column: int) -> list[str]:
        """A list, such as a text's sentences, is joined by spaces."""
        if self.separator:
            return self.cells(column)
        return [self.text(cell, row) for row, cell in enumerate(self.cells(column))]

    def text(self, cell: Any, row: int) -> str:
        if isinstance(cell, list):
            return " ".join(self.text(item, row) for item in cell).strip()
        if isinstance(cell, dict | bytes):
            raise UserError(
                f"{self.place(row)}: {str(cell)[:40]} is not a text. Choose columns with --text and --label."
            )
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return ""
        text = str(cell).replace("\r\n", "\n").strip()
        if not text.isascii() and re.search("[\ud800-\udfff]", text):  # JSON can spell half an emoji
            raise UserError(f"{self.place(row)}: the text holds half a character. Remove it.")
        return text


def read_table(paths: Sequence[Path], source: TaskSource, wanted: Sequence[str] = ()) -> Table:
    """Several paths are line-aligned files, one for each column. `wanted` columns help to find the header."""
    path = paths[0]
    if len(paths) > 1:
        table = _read_aligned(paths, source.encoding)
    elif suffix(path) in (".parquet", ".pq"):
        table = _read_parquet(path)
    elif suffix(path) in (".json", ".jsonl", ".ndjson"):
        table = _read_json(path, read_text(path, source.encoding))
    else:
        table = Table(path, *read_delimited(path, read_text(path, source.encoding), source, wanted))
    if not table.rows:
        raise UserError(f"{path} has no rows. Every split needs at least one.")
    return table


def _read_aligned(paths: Sequence[Path], encoding: str | None) -> Table:
    columns = [list(map(str.strip, each_line(read_text(path, encoding).rstrip() + "\n"))) for path in paths]
    if len(set(map(len, columns))) > 1:
        counts = ", ".join(f"{path.name} has {len(lines):,}" for path, lines in zip(paths, columns, strict=True))
        raise UserError(f"The files in {paths[0].parent} must match line by line, but {counts} lines. Align them.")
    rows = {line: row for line, row in enumerate(zip(*columns, strict=True), 1) if any(row)}
    together = paths[0].with_name("|".join(path.name for path in paths))
    return Table(together, [column_of(path) for path in paths], list(rows.values()), list(rows))


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet  # slow to import

    try:
        table = pyarrow.parquet.ParquetFile(path).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from error
    return _from_records(path, (record for batch in table.to_batches(10_000) for record in batch.to_pylist()))


def _read_json(path: Path, text: str) -> Table:
    lines: list[int] = []

    def records() -> Iterator[Any]:
        for line, value, is_alone in _json_values(path, text):
            if is_squad(value):
                yield from questions(path, value)
            elif isinstance(value, list):
                yield from value
            elif isinstance(value, dict) and isinstance(value.get("data"), list) and value.keys() <= WRAPPER:
                yield from value["data"]
            elif suffix(path) == ".json" and is_alone and (by_column := _columns(value)):
                yield from by_column
            else:
                lines.append(line)
                yield value

    table = _from_records(path, records())
    return Table(path, table.header, table.rows, lines if len(lines) == len(table.rows) else ())


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any, bool]]:
    """One value, or one after another, however they are spread over lines: its line, and whether it is the only one."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (following := SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start, is_first = line + text.count("\n", start, following), following, not end
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place = f"{path}, line {getattr(error, 'lineno', line)}"
            raise UserError(f"{place}: broken JSON ({getattr(error, 'msg', error)}). Correct it.") from error
        yield line, value, is_first and bool(SPACE.fullmatch(text, end))


def _columns(value: Any) -> list[dict]:
    """The rows of a table that is stored by column: as lists, or as pandas does, by row number."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in columns):
        numbers = dict.fromkeys(number for column in columns for number in column)
        return [{name: column.get(number) for name, column in value.items()} for number in numbers]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return []
    is_sentence = any(isinstance(word, str) for name in ("tokens", "words") for word in value.get(name, ()))
    return [] if is_sentence else [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def _from_records(path: Path, records: Iterable[Any]) -> Table:
    header: dict[str, str] = {}
    rows: list[list] = []
    fold = cache(lambda name: name.strip().lower())  # a field is one column, however each row spells it
    for record in records:
        if not isinstance(record, dict):
            raise UserError(f'{path}, row {len(rows) + 1}: not a JSON object. Write it like {{"text": "..."}}.')
        if isinstance(record.get("translation"), dict):  # the Hub's form: {"translation": {"en": ..., "fr": ...}}
            record |= record.pop("translation")
        cells = {fold(name): cell for name, cell in record.items()}
        if len(cells) < len(record):
            raise UserError(f"{path}, row {len(rows) + 1}: two fields differ only in case. Rename one of them.")
        if not cells.keys() <= header.keys():
            header |= {fold(name): name for name in record if fold(name) not in header}
        rows.append(list(map(cells.get, header)))
    for row in rows:
        row += [None] * (len(header) - len(row))
    return Table(path, list(header.values()), rows)
