"""A task is data: texts, targets, the names of its labels and the metrics that score it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from isoflop.files import digest

Kind = Literal["classification", "similarity", "tagging", "question_answering", "text_to_text"]


@dataclass(frozen=True)
class Split:
    """
    kind                inputs                  target
    classification      one text or two         a class index
    similarity          one text or two         a number
    tagging             a sentence's words      a tag index for each word
    question_answering  question, passage       a list of answers, each (first character's index, text)
    text_to_text        the whole prompt        a list of reference texts; the first is trained on
    """

    inputs: list[tuple[str, ...]]
    targets: list
    weights: list[float] | None = None  # in a mixture, each row's chance of being drawn

    def take(self, rows: Sequence[int]) -> "Split":
        weights = self.weights and [self.weights[row] for row in rows]
        return Split([self.inputs[row] for row in rows], [self.targets[row] for row in rows], weights)


@dataclass(frozen=True)
class Task:
    name: str  # safe as a folder name
    kind: Kind
    labels: tuple[str, ...]  # of classification and tagging
    train: Split
    dev: dict[str, Split]  # the first is the main one
    metrics: tuple[str, ...]  # the first is the main one
    symmetric: bool = False  # whether a pair means the same in both orders
    epochs: int = 3  # of fine-tuning, by default
    glue: str | None = None  # the GLUE task whose columns and labels it has
    columns: tuple[str, ...] = field(default=(), compare=False)  # what the file calls the inputs
    templates: tuple[str, ...] = ()  # made the prompts of text_to_text; `read_inputs` takes them as `template`
    original: "Task | None" = None  # of a task recast as text, which is still scored as the original
    parts: "tuple[Task, ...]" = ()  # of a mixture, one for each dev split

    @cached_property
    def hash(self) -> str:
        """Identifies the content, whatever the task is called and however its files were stored."""
        splits = [(name, split.inputs, split.targets) for name, split in [("train", self.train), *self.dev.items()]]
        metrics = [name for name in self.metrics if name != "macro_f1"]  # runs stored without it stay valid
        scored_as = [task.hash for task in (self.original, *self.parts) if task]
        optional = filter(None, [self.train.weights, scored_as])
        return digest([self.kind, self.labels, metrics, self.symmetric, splits, *optional])
