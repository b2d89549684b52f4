"""Tables for the terminal. Every cell is plain text, so that a user's words are never read as markup."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

# A command's result twice: as a JSON value, and for people (None if they have seen it already).
Result = tuple[Any, RenderableType | None]


def table(headings: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    shown = Table(*(Column(Text(heading), overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        shown.add_row(*(Text(str(cell)) for cell in row))
    return shown


def fields(values: Mapping[str, Any]) -> Table:
    shown = Table.grid(Column(), Column(overflow="fold"), padding=(0, 2))
    for name, value in values.items():
        text = f"{value:,}" if isinstance(value, int) else f"{value:.4g}" if isinstance(value, float) else str(value)
        shown.add_row(Text(name.replace("_", " ")), Text(text))
    return shown
