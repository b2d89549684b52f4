"""A report's content, in no particular format. Every string is plain text, which each format escapes."""

from dataclasses import dataclass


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
    file: str  # a PNG in the report's folder


@dataclass(frozen=True)
class Document:
    title: str
    summary: str
    verdict: str
    sections: list[Table | Picture]
