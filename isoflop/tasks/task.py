"""A task is data: texts, targets, the names of its labels and the metrics that score it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from isoflop.files import digest

Kind = Literal["classification", "similarity", "tagging"]


@dataclass(frozen=True)
class Split:
    inputs: list[tuple[str, ...]]  # one text, two texts, or the words of a sentence to tag
    targets: list  # a class index, a similarity, or a list with one tag index for each word


@dataclass(frozen=True)
class Task:
    name: str  # safe as a folder name
    kind: Kind
    labels: tuple[str, ...]  # empty for similarity
    train: Split
    dev: dict[str, Split]  # the first is the main one
    metrics: tuple[str, ...]  # the first is the main one
    symmetric: bool = False  # whether pairs are trained in both orders
    epochs: int = 3  # of fine-tuning, by default

    @cached_property
    def hash(self) -> str:
        """Identifies the content, whatever the task is called and however its files were stored."""
        splits = [(name, split.inputs, split.targets) for name, split in [("train", self.train), *self.dev.items()]]
        return digest([self.kind, self.labels, self.metrics, self.symmetric, splits])
