"""Where a task's files are and how to read them. Nothing here touches them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from isoflop.errors import unknown
from isoflop.settings import convert, require
from isoflop.tasks.task import Kind

Place = str | os.PathLike


@dataclass(frozen=True)
class TaskSource:
    """What is left out is read from the files."""

    path: str | None = None
    train: str | None = None
    dev: str | None = None
    text: tuple[str, ...] = ()  # columns, by name or by number from 1
    label: str | None = None
    kind: Kind | None = None
    name: str | None = None
    labels: tuple[str, ...] = ()  # new names: each OLD=NEW, or those of 0, 1, ... in order
    template: tuple[str, ...] = ()
    source: str | None = None  # languages
    target: str | None = None
    separator: str | None = None
    quotes: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    dev_share: float = 0.1  # of the rows, where there is no dev file
    split_seed: int = 0
    parts: "tuple[tuple[TaskSource, float], ...]" = ()  # of a mixture, with their weights

    def __post_init__(self) -> None:
        require(not (self.path and self.train), "--task and --train both name the training data. Keep one.")
        require(0 < self.dev_share < 1, f"--dev-share must lie between 0 and 1, not {self.dev_share}.")
        require(self.quotes in (None, "csv", "none"), f"--quotes must be csv or none, not '{self.quotes}'.")
        require(self.decimal in (None, ".", ","), f"--decimal must be '.' or ',', not '{self.decimal}'.")
        require(len(self.separator or ",") == 1, f"--separator must be one character or tab, not '{self.separator}'.")

    def __str__(self) -> str:
        return " + ".join(str(part) for part, _ in self.parts) or self.path or self.train or self.dev or ""

    @property
    def is_local(self) -> bool:
        """Whether it is read without the Hub."""
        if self.parts:
            return all(part.is_local for part, _ in self.parts)
        path = Path(self.path or ".").expanduser()
        return path.exists() or path.parts[0].lower() != "glue"


def task(path: Place | None = None, **options: Any) -> TaskSource:
    """Describes a task: a file, a folder or `glue/NAME`, or `train=` and `dev=` files.

    The options are the fields of `TaskSource`, and mean what the flags of `isoflop finetune` do.
    """
    given = {name: value for name, value in {"path": path, **options}.items() if value is not None}
    return TaskSource(**{name: _option(name, value) for name, value in given.items()})


def mixture(parts: Mapping[Any, float] | Sequence[Any], name: str = "mixture") -> TaskSource:
    """Trains on several tasks as text. Each is drawn in proportion to its weight; in a list, equally often."""
    pairs = parts.items() if isinstance(parts, Mapping) else [(part, 1) for part in parts]
    require(pairs, "A mixture needs at least one task.")
    weights = [convert(f"The weight of {part}", weight, float) for part, weight in pairs]
    require(min(weights) > 0, f"The weights of a mixture must be above 0, not {min(weights):g}.")
    return TaskSource(name=name, parts=tuple(zip(map(as_source, parts), weights, strict=True)))


def as_source(source: Place | TaskSource) -> TaskSource:
    return source if isinstance(source, TaskSource) else task(source)


def _option(name: str, value: Any) -> Any:
    known = [field for field in TaskSource.__annotations__ if field != "parts"]
    if name not in known:
        raise unknown("task option", name, known)
    if name == "labels" and isinstance(value, Mapping):
        return tuple(f"{old}={new}" for old, new in value.items())
    if name == "labels" and isinstance(value, str):
        return tuple(value.split(","))
    if name in ("text", "labels", "template"):
        return tuple(map(str, [value] if isinstance(value, str | int) else value))
    if name == "kind":
        kind = value.replace("-", "_").replace("regression", "similarity")
        if kind not in get_args(Kind):
            raise unknown("kind of task", value, get_args(Kind))
        return kind
    if name == "separator" and value in ("tab", r"\t"):
        return "\t"
    return convert(name, value, {"dev_share": float, "split_seed": int}.get(name, str))
