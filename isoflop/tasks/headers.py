"""Tells a table's header from its titles and its data by how they are written, where its names are not usual ones."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path

from isoflop.errors import UserError
from isoflop.tasks.labels import NUMERAL
from isoflop.tasks.names import LABELS, TEXTS, column_key

TITLES, COMPARED = 10, 500  # the most rows above a header, and how many below it are compared with it
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
SENTENCE = re.compile(r"[.!。！]$|^[a-z]\S*( \S+){4}|^[^?]{60,}$|^.{120}")  # a question may be a heading
CAPTION = re.compile(r"\b\d{4}\b|:")  # as in `Exported by: Anna, May 2024`

Row = list[str]

logger = logging.getLogger(__name__)


def header_row(path: Path, rows: list[Row], lines: list[int], is_named: bool, by_number: bool) -> int | None:
    """Its position, if any. The first row `is_named` if it has a usual name. Columns `by_number` settle a doubt."""
    first, below = rows[0], rows[1:COMPARED]
    if by_number and not is_named:
        return None
    if first == [str(number) for number in range(len(first))]:  # pandas' names for unnamed columns
        return 0
    if row := _below_titles(path, rows, lines):
        return row
    if _recurs(first, rows, str):
        return None
    is_header = _are_names(first, below) if len(first) > 1 else not re.search(r" .* |[.!?。]$|^\d+$", first[0])
    if is_header is None and not by_number:
        raise UserError(
            f"{path}, line {lines[0]} could be the header or a row of data. If it is the header, give "
            f"{_flag(first, below)}. If it is data, give --text {_text_column(first, below) + 1}."
        )
    if is_header and not (is_named or any(_is_numeric(column) for _, column in _columns(first, below))):
        number = _text_column(first, below) + 1
        logger.warning(f"{path}, line {lines[0]} is taken for the header. If it is data, give --text {number}.")
    return 0 if is_header else None


def _below_titles(path: Path, rows: list[Row], lines: list[int]) -> int | None:
    """A later row of names is the header if it has no label, and those above look like titles. One sign is a doubt."""
    for row in reversed(range(1, min(TITLES + 1, len(rows) - 1))):
        cells, below = rows[row], rows[row + 1 : COMPARED]
        if len(cells) < 2 or (are_names := _are_names(cells, below)) is False:
            continue
        has_no_label = are_names and any(
            column_key(cell) in LABELS or (cell and _is_labels(column)) for cell, column in _columns(cells, below)
        )
        is_set_apart = lines[row] - lines[row - 1] > lines[row + 1] - lines[row] or all(
            len(title) < len(cells) or CAPTION.search(" ".join(title)) for title in rows[:row]
        )
        if not (has_no_label or is_set_apart) or any(_recurs(each, rows, str.casefold) for each in rows[: row + 1]):
            continue
        if has_no_label and is_set_apart:
            return row
        raise UserError(
            f"{path}: the header could be line {lines[0]}, or line {lines[row]} below a title. "
            f"Give {_flag(rows[0], below)} for the first, or {_flag(cells, below)} for the second."
        )
    return None


def _are_names(row: Row, below: list[Row]) -> bool | None:
    """Whether the row is written like a header or like the data below it. None if it could be either."""
    columns = _columns(row, below)
    if any(map(NUMBER.fullmatch, row)) or any(NUMERAL.fullmatch(cell) and _is_numeric(rest) for cell, rest in columns):
        return False
    if not below or set(map(column_key, row)) & set(LABELS):
        return True
    last_words = {column_key(cell.split()[-1]) for cell in row if 0 < len(cell.split()) < 4}
    stands_out = last_words & {*LABELS, *TEXTS} or any(
        cell and (len(below) > 20 or _is_labels(column)) and _shape(cell) not in map(_shape, column)
        for cell, column in columns
    )
    if any(SENTENCE.search(cell) and any(map(SENTENCE.search, column)) for cell, column in columns):
        return None if stands_out else False
    are_words = all(" " not in cell and len(cell.encode()) <= 30 for cell in row)
    as_short = sum(max(map(len, other)) <= max(map(len, row)) for other in below)
    are_headings = as_short < len(below) / 20 and len({cell[0].islower() for cell in row if cell}) == 1
    return True if stands_out or are_words or are_headings else None


def _recurs(row: Row, rows: list[Row], spell: Callable[[str], str]) -> bool:
    """A column's name does not come again in the column."""
    pairs = (pair for other in rows if other != row for pair in zip(row, other, strict=False))
    return any(cell and spell(cell) == spell(other) for cell, other in pairs)


def _columns(row: Row, below: list[Row]) -> list[tuple[str, Sequence[str]]]:
    return list(zip(row, zip_longest(*below, fillvalue=""), strict=False))


def _is_numeric(column: Sequence[str]) -> bool:
    return sum(bool(NUMERAL.fullmatch(cell)) for cell in column) > len(column) / 2


def _is_labels(column: Sequence[str]) -> bool:
    """Numbers, or classes among which a new one would be a surprise."""
    return _is_numeric(column) or (all(column) and list(Counter(column).values()).count(1) <= len(column) / 5)


def _shape(cell: str) -> tuple[bool, ...]:
    return bool(NUMERAL.fullmatch(cell)), cell[:1].isupper(), " " in cell


def _text_column(row: Row, below: list[Row]) -> int:
    lengths = [sum(map(len, column)) for _, column in _columns(row, below)] or [0]
    return lengths.index(max(lengths))


def _flag(header: Row, below: list[Row]) -> str:
    return f"--text {shlex.quote(header[_text_column(header, below)])}"
