"""Turns rows into a task of each kind: its targets, the names of its labels and its metrics."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from isoflop.tasks.glue import GLUE
from isoflop.tasks.labels import classes, fold, listed, numbers
from isoflop.tasks.rows import Rows
from isoflop.tasks.scores import ENTITY_TAG, OUTSIDE
from isoflop.tasks.task import Kind, Split, Task

Splits = Mapping[str, Rows]  # the first decides the labels; it is `train` if there is one
UNTRAINED = "does not occur in the training file. Correct it, or add training rows that have it."

logger = logging.getLogger(__name__)


def make_task(
    name: str, kind: Kind, splits: Splits, metrics: tuple[str, ...], target: Callable[[Any], Any] | None = None
) -> Task:
    made = {
        split: Split(rows.inputs, list(map(target, rows.labels)) if target else rows.labels)
        for split, rows in splits.items()
    }
    return Task(name, kind, (), made.pop("train", Split([], [])), made, metrics)


def classification(name: str, splits: Splits, glue: str | None, official: bool, literal: bool, asked: bool) -> Task:
    """The classes are those of `glue` if the labels fit them, and else the file's own.

    `literal` labels differ if their case does. Unless the user `asked` for classes, a word among numbers is a slip.
    """
    first = next(iter(splits.values()))
    counts = Counter(first.labels if "train" in splits else chain(*(rows.labels for rows in splits.values())))
    spell = (lambda label: label.removesuffix(".0")) if literal else fold
    labels = GLUE[glue].labels if glue else ()
    indices = {spell(text): index for index, label in enumerate(labels) for text in (str(index), label)}
    strangers = [label for label in counts if spell(label) not in indices]
    if strangers and official:
        rows = next(rows for rows in splits.values() if strangers[0] in rows.labels)
        raise rows.error(strangers[0], f"is not one of {glue}'s. Write one of: {', '.join(indices)}.")
    if strangers:
        glue, labels = None, tuple(sorted(set(map(spell, counts)))) if literal else classes(counts)
        indices = {spell(label): index for index, label in enumerate(labels)}
        _check_own_classes(first, spell, asked, "train" in splits)
        if literal and len(set(map(fold, labels))) < len(labels):
            logger.warning(f"{name}: labels that differ only in spelling are classes apart. --label COLUMN joins them.")
    elif not (official or literal) and all(spell(label).isdigit() for label in counts):
        labels = tuple(map(str, range(len(labels))))  # the user's 0 and 1 need not mean what GLUE's do
    indices = {fold(text): index for text, index in indices.items()} | indices
    trained = {indices[spell(label)] for label in counts}
    targets = {}
    for rows in splits.values():
        for label in dict.fromkeys(rows.labels):
            targets[label] = indices.get(spell(label), indices.get(fold(label)))
            if targets[label] not in trained:
                raise rows.error(label, UNTRAINED)
    _require_two(splits, len(trained))
    task = make_task(name, "classification", splits, ("accuracy", "macro_f1"), targets.get)
    return _like_glue(replace(task, labels=labels), glue)


def similarity(
    name: str, splits: Splits, glue: str | None, official: bool, decimal: str | None, separator: str | None
) -> Task:
    values = numbers(dict.fromkeys(chain(*(rows.labels for rows in splits.values()))), decimal, separator)
    for rows in splits.values():
        for label in rows.labels:
            if label not in values or (official and not 0 <= values[label] <= 5):
                cure = "a number from 0 to 5" if official else "a number, or give --kind classification"
                raise rows.error(label, f"is not a similarity or another score. Write {cure}.")
    glue = glue if glue == "stsb" and all(0 <= value <= 5 for value in values.values()) else None
    if glue:  # the Hub stores float32; rounded, it equals the number in the TSV file
        values = {label: round(value, 5) for label, value in values.items()}
    return _like_glue(make_task(name, "similarity", splits, ("spearman", "pearson"), values.get), glue)


def tagging(name: str, splits: Splits) -> Task:
    first = next(iter(splits.values()))
    labels = tuple(sorted(set(first.each_label())))
    # One stray tag would otherwise turn entity F1 into another metric.
    if any(label.startswith(("B-", "I-")) for label in labels):
        for label in (label for label in labels if not ENTITY_TAG.fullmatch(label)):
            raise first.error(label, "stands among BIO tags but is not one. Write O, or a type after B- or I-.")
    indices = {label: index for index, label in enumerate(labels)}
    for rows in splits.values():
        for label in (label for label in rows.each_label() if label not in indices):
            raise rows.error(label, UNTRAINED)
    _require_two(splits, len(labels))
    task = make_task(name, "tagging", splits, tag_metrics(labels), lambda tags: [indices[tag] for tag in tags])
    return replace(task, labels=labels)


def tag_metrics(labels: tuple[str, ...]) -> tuple[str, ...]:
    has_background = OUTSIDE in labels or all(map(ENTITY_TAG.fullmatch, labels))
    return ("f1", "accuracy") if has_background else ("accuracy",)


def _like_glue(task: Task, glue: str | None) -> Task:
    if glue is None:
        return task
    layout = GLUE[glue]
    return replace(task, metrics=layout.metrics, symmetric=layout.symmetric, epochs=layout.epochs, glue=glue)


def _check_own_classes(rows: Rows, spell: Callable[[str], str], asked: bool, for_training: bool) -> None:
    """Nothing but the file lists them, so a slip must not pass for a class."""
    counts = Counter(rows.labels)
    words = [label for label in counts if not re.fullmatch("-?[0-9]+", fold(label))]
    if not asked and 0 < sum(counts[word] for word in words) < len(rows.labels) / 2:
        raise rows.error(words[0], "is not a whole number, as most are. Correct it, or give --kind classification.")
    sizes: Counter[str] = Counter()
    for label, count in counts.items():
        sizes[spell(label)] += count
    single = [label for label in counts if sizes[spell(label)] == 1]
    if single and for_training:
        others = f" So do: {listed(single[:-1])}." if single[1:] else ""
        logger.warning(rows.error(single[-1], f"occurs only once, and becomes a class.{others} Is it a slip?"))


def _require_two(splits: Splits, count: int) -> None:
    if count < 2 and "train" in splits:
        train = splits["train"]
        raise train.error(next(train.each_label()), "is the only one in this file. A task needs two or more.")
