"""Tab-separated rows of texts and a label. Quotes are text: CSV quoting would merge rows of GLUE's files."""

import logging
from itertools import islice
from pathlib import Path

from isoflop.errors import UserError
from isoflop.tasks.lines import numbered_lines
from isoflop.tasks.rows import Label, Row

HEADER_SEARCH_LINES = 10

logger = logging.getLogger(__name__)


def find_header(path: Path, columns: tuple[str, ...]) -> tuple[int, tuple[str, ...]] | None:
    """The number and the cells of the line that names `columns`, in any order and case."""
    for number, line in islice(numbered_lines(path), HEADER_SEARCH_LINES):
        header = tuple(cell.lower() for cell in _cells(line))
        if set(columns) <= set(header):
            return number, header
    return None


def read_rows(path: Path, columns: tuple[str, ...], implied_header: tuple[str, ...] = ()) -> list[Row]:
    """Reads `columns`: the texts, then the label. Only blank lines and a title above the header are passed over."""
    header_number, header = find_header(path, columns) or (0, implied_header)
    if any(header.count(column) > 1 for column in columns):
        raise UserError(f"{path}, line {header_number}: the header names a column twice. Rename one of them.")
    rows = []
    for number, line in numbered_lines(path):
        cells = _cells(line)
        if not cells or number == header_number:
            continue
        if not header:
            raise UserError(f"{path}, line {number}: expected a header with the unquoted, tab-separated {columns}.")
        if number < header_number:
            logger.warning("%s, line %d is above the header, and is taken for a title.", path, number)
            continue
        # Empty cells at the end may be missing, as spreadsheets leave them out.
        record = dict(zip(header, cells, strict=False))
        *texts, label = (record.get(column, "") for column in columns)
        if len(cells) > len(header):
            problem = f"has {len(cells)} columns, not {len(header)}. Remove any tab inside a text"
        elif not label or not any(texts):
            problem = f"has no {'text' if label else 'label'}. Expected the tab-separated columns {header}"
        elif label.lower() == columns[-1]:
            problem = "repeats the header. Remove it"
        else:
            rows.append(Row(tuple(texts), (Label(label.removesuffix(".0"), path, number),)))  # pandas writes 1 as 1.0
            continue
        raise UserError(f"{path}, line {number}: the row {problem}. It begins {line.rstrip()[:40]!r}.")
    if not rows:
        raise UserError(f"{path} has no rows. Every split needs at least one.")
    for position, column in enumerate(columns[:-1]):
        if not any(row.inputs[position] for row in rows):
            raise UserError(f"{path}: the column '{column}' is empty in every row. Fill it in.")
    return rows


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.rstrip().split("\t")] if line.strip() else []
