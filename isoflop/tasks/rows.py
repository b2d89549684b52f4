"""What every task reader shares: rows that remember where they were read, and the checks on their labels."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from isoflop.errors import UserError
from isoflop.tasks.task import Kind, Split


class Label(NamedTuple):
    text: str
    file: Path
    line: int

    def error(self, complaint: str) -> UserError:
        return UserError(f"{self.file}, line {self.line}: the label '{self.text}' {complaint}")


class Row(NamedTuple):
    inputs: tuple[str, ...]
    labels: tuple[Label, ...]  # one for each word in tagging, else one in all


def visible_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))


def plain_name(path: Path) -> str:
    """A file's name as the readers match it: in lower case and without `.gz`."""
    return path.name.lower().removesuffix(".gz")


def label_texts(rows: Iterable[Row]) -> tuple[str, ...]:
    return tuple(sorted({label.text for row in rows for label in row.labels}))


def make_splits(
    kind: Kind, indices: dict[str, int], train: list[Row], dev: dict[str, list[Row]]
) -> tuple[Split, dict[str, Split]]:
    """Turns labels into targets. `indices` gives the class of each way that a label may be written."""
    trained = {indices.get(text) for text in label_texts(train)}

    def index(label: Label) -> int:
        if label.text not in indices or indices[label.text] not in trained:
            raise label.error("does not occur in the training file. Correct it, or add training rows that have it.")
        return indices[label.text]

    def target(row: Row) -> int | float | list[int]:
        if kind == "tagging":
            return [index(label) for label in row.labels]
        return _similarity(row.labels[0]) if kind == "similarity" else index(row.labels[0])

    def split(rows: list[Row]) -> Split:
        return Split([row.inputs for row in rows], [target(row) for row in rows])

    splits = split(train), {name: split(rows) for name, rows in dev.items()}
    if kind != "similarity" and len(trained) < 2:
        raise train[0].labels[0].error("is the only one in this file. A task needs two or more.")
    return splits


def _similarity(label: Label) -> float:
    try:
        value = float(label.text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 5:
        raise label.error("is not a similarity. Write a number from 0 to 5, with a decimal point.")
    return round(value, 5)  # the Hub stores float32; rounded, it equals the number in the TSV file
