"""Numbered lines of a UTF-8 file, gzip'd or not."""

from collections.abc import Iterator
from pathlib import Path

from isoflop.data.documents import read_lines


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    return enumerate(read_lines(path), 1)
