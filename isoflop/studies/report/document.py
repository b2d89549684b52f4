"""A report's content, in no particular format. Every string is plain text, which each format escapes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 2  # the leading columns that name a row; the rest hold its values
    detail: bool = False  # left out of the terminal


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    name: str  # of its files in the report's folder
    png: bytes = field(repr=False)
    pdf: bytes = field(repr=False)


@dataclass(frozen=True)
class Document:
    title: str
    summary: str
    verdict: str
    sections: list[Table | Picture]
