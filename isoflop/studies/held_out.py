"""The task that tuning sees: the training split alone, with some of its rows held out to score on."""

from dataclasses import replace
from itertools import accumulate, pairwise
from math import fsum

from isoflop.files import digest
from isoflop.settings import require
from isoflop.tasks.prompts import as_text, mix
from isoflop.tasks.task import Task

SHARE, MOST_ROWS = 0.2, 2000


def held_out(task: Task) -> Task:
    """Rows are held out in the order of their text's hash, so duplicates stay on one side."""
    if task.parts:
        ends = accumulate((len(part.train.inputs) for part in task.parts), initial=0)
        weights = [fsum((task.train.weights or [])[start:end]) for start, end in pairwise(ends)]
        return mix(task.name, list(zip(map(held_out, task.parts), weights, strict=True)))
    if task.original:
        return as_text(held_out(task.original), task.templates)
    groups: dict[str, list[int]] = {}
    for row, texts in enumerate(task.train.inputs):
        groups.setdefault(_text_hash(task, texts), []).append(row)
    require(len(groups) > 1, f"Tuning holds out some training rows, but {task.name} has only one text. Give it more.")
    wanted, rows = min(SHARE * len(task.train.inputs), MOST_ROWS), set[int]()
    for key in sorted(groups)[:-1]:
        if len(rows) < wanted:
            rows.update(groups[key])
    train = task.train.take([row for row in range(len(task.train.inputs)) if row not in rows])
    return replace(task, train=train, dev={"held_out": task.train.take(sorted(rows))})


def _text_hash(task: Task, texts: tuple[str, ...]) -> str:
    """The same for copies that differ in case, spacing or a pair's order, and for questions on one passage."""
    words = [text.casefold().split() for text in (texts[1:] if task.kind == "question_answering" else texts)]
    return digest(words if task.kind == "tagging" else sorted(words))
