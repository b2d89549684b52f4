"""CSV and TSV: finds the separator and the header, and whether quotes are syntax or text."""

import csv
import logging
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

from isoflop.errors import UserError
from isoflop.tasks.description import TaskSource
from isoflop.tasks.headers import header_row
from isoflop.tasks.lines import each_line
from isoflop.tasks.names import KNOWN, LANGUAGE_OF, column_key

SEPARATORS = "\t;,|"  # of two that fit, the first is less likely to be part of a text
SAMPLE = 30  # rows among which the header is sought
SURE = 2  # a row with so many known names is the header
EXCEL_HINT = re.compile(r'"?sep=(.)"?[\t;,]*(?=\n)', re.IGNORECASE)
QUOTED_CELL = re.compile(r'"(?<![^\t\n]")(?:[^"]++|"")*+"(?=[\t\n])')
TOTALS = ("total", "totals", "grand total", "sum", "average")

Record = tuple[int, list[str]]  # the line where a row begins, and its cells

logger = logging.getLogger(__name__)
csv.field_size_limit(2**31 - 1)


class Header(NamedTuple):
    separator: str
    line: int
    evidence: int  # how many of its cells are known names; a name that the user gave counts twice


def read_delimited(
    path: Path, text: str, source: TaskSource, wanted: Sequence[str]
) -> tuple[list[str], list[list[str]], list[int], str]:
    """The header, the rows, their lines and the separator. Without a header, columns are called 1, 2, ..."""
    if hint := EXCEL_HINT.match(text):
        text = text[hint.end() :]
    separator, start, evidence = find_header(text, source.separator or (hint[1] if hint else None), wanted)
    quoted = source.quotes == "csv" if source.quotes else separator != "\t" or is_quoted(text)
    lines: list[int] = []
    rows: list[list[str]] = []
    try:
        for line, cells in _records(text, separator, quoted, strict=True):
            lines.append(line)
            rows.append(cells)
    except csv.Error as error:
        raise UserError(
            f"{path}, line {error}: a quoted text is not closed, or goes on after its closing quote. "
            'Write a quote inside it as "", or give --quotes none if quotes are ordinary text.'
        ) from error
    titles = bisect_left(lines, start)
    if titles == len(rows):
        return [], [], [], separator
    by_number = bool(wanted) and all(map(str.isdigit, wanted))
    row = 0 if evidence >= SURE else header_row(path, rows[titles:], lines[titles:], evidence > 0, by_number)
    titles += row or 0
    for line in lines[:titles]:
        logger.warning(f"{path}, line {line} is above the header, and is taken for a title.")
    del rows[:titles], lines[:titles]
    if rows[-1][0].casefold() in TOTALS:
        logger.warning(
            f"{path}, line {lines[-1]} looks like a row of totals, and is read as data. If it is, remove it."
        )
    if row is None:
        header = [str(number + 1) for number in range(Counter(map(len, rows)).most_common(1)[0][0])]
    else:
        header, _ = rows.pop(0), lines.pop(0)
        if (len(header) > 1 or evidence >= SURE) and header in rows:
            is_data = [cells != header for cells in rows]
            for line in sorted(set(lines) - set(compress(lines, is_data))):
                logger.warning(f"{path}, line {line} repeats the header, and is passed over.")
            rows, lines = list(compress(rows, is_data)), list(compress(lines, is_data))
    for line, cells in zip(lines, rows, strict=True):
        if len(cells) > len(header):
            raise UserError(
                f"{path}, line {line}: the row has {len(cells)} columns, not {len(header)}. "
                f"Put a text that holds {separator!r} in quotes{'' if quoted else ' and give --quotes csv'}, "
                "or give --separator if that is not the file's."
                + " If a title stands above the header, name the text's column with --text."
                * (evidence < SURE)
            )
        if len(cells) < len(header):  # spreadsheets leave out empty cells at the end
            cells += [""] * (len(header) - len(cells))
    return header, rows, lines, separator


def find_header(text: str, separator: str | None = None, wanted: Sequence[str] = ()) -> Header:
    """The row with the most known names, or else the first full one under the separator that fits best."""
    start = "".join(islice(each_line(text), 20 * SAMPLE))
    samples = {
        mark: list(islice(_records(start, mark, mark != "\t" or is_quoted(start), strict=False), SAMPLE))
        for mark in separator or SEPARATORS
    }
    named = {column_key(name) for name in wanted if not name.isdigit()}

    def evidence(sample: list[Record], row: int) -> int:
        cells, below = sample[row][1], [len(cells) for _, cells in sample[row + 1 :]]
        keys = {column_key(cell) for cell in cells}
        if row:  # further down, a text that lists known words must not pass for the header
            keys -= LANGUAGE_OF.keys() - named
            if sum(min(2, len(cells)) <= width <= len(cells) for width in below) < len(below) / 2:
                return 0
        return len(keys & (KNOWN | named)) + len(keys & named)

    headers = [
        Header(mark, line, evidence(sample, row))
        for mark, sample in samples.items()
        for row, (line, _) in enumerate(sample)
    ]
    if not headers:
        return Header("\t", 1, 0)
    best = max(headers, key=lambda header: header.evidence)
    if best.evidence >= SURE or (best.evidence and best.line == headers[0].line):
        return best

    def fit(mark: str) -> float:
        widths = Counter(len(cells) for _, cells in samples[mark] if len(cells) > 1)
        return max(widths.values(), default=0) / max(len(samples[mark]), 1)

    mark = max(samples, key=fit)
    if fit(mark) <= 0.5:
        return Header(separator or "\t", 1, 0)  # one column
    titles = [line for line, cells in samples[mark] if sum(map(bool, cells)) < 2]
    return next((header for header in headers if header.separator == mark and header.line not in titles), best)


def is_quoted(text: str) -> bool:
    """Whether a spreadsheet or a CSV library wrote these tab-separated lines. In GLUE's, quotes are text."""
    cells = QUOTED_CELL.findall(text)
    if not cells or sum(cell.count('"') for cell in cells) != text.count('"'):
        return False
    if text.startswith('"') or any('""' in cell[1:-1] for cell in cells):
        return True
    if quotes_hold_breaks(text):  # or they are two stray quotes, if every line is a whole row
        tabs = {line.count("\t") for line in each_line(text) if not line.isspace()}
        return len(tabs) > 1 or tabs == {0}
    return any("," in cell or ";" in cell for cell in cells)


def quotes_hold_breaks(text: str) -> bool:
    return any("\n" in cell or "\t" in cell for cell in QUOTED_CELL.findall(text))


def _records(text: str, separator: str, quoted: bool, strict: bool) -> Iterator[Record]:
    """The rows that are not blank, without white space around cells or empty cells at the end."""
    # Spaces may pad a quoted cell, in a file that was typed or aligned.
    lines = each_line(_unpadded(text, separator) if quoted else text)
    reader = csv.reader(
        lines, delimiter=separator, quotechar='"' if quoted else None, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for written in reader:
            cells = list(map(str.strip, written))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def _unpadded(text: str, separator: str) -> str:
    ends = re.escape(separator) + "\n"
    if not re.search(f'" +[{ends}]', text):
        return text
    return re.sub(f'(?<![^{ends}]) *+("(?:[^"]++|"")*+") *', r"\1", text)
