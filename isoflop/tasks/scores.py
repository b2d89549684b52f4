"""A task's official metrics, as fractions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from isoflop.tasks.task import Task

OUTSIDE = "O"
ENTITY_TAG = re.compile(r"O|[BIESLU](-.+)?")  # BIO, and BIOES and BILOU, which also mark where an entity ends


def score(task: Task, predictions: Mapping[str, Sequence]) -> dict[str, float]:
    """Scores predictions for each dev split, given in the form of its targets.

    The main split's keys are the metrics' names. Those of further splits get a suffix: `accuracy_mismatched`.
    """
    scores = {}
    for position, (name, split) in enumerate(task.dev.items()):
        predicted = predictions[name]
        if len(predicted) != len(split.targets) or (
            task.kind == "tagging" and list(map(len, predicted)) != list(map(len, split.targets))
        ):
            raise ValueError(f"The predictions for {task.name}/{name} do not have the shape of its targets.")
        for metric in task.metrics:
            scores[f"{metric}_{name}" if position else metric] = float(_measure(task, metric, split.targets, predicted))
    return scores


def entities(tags: Iterable[str]) -> list[tuple[int, int, str]]:
    """The first word, last word and type of each entity. As in conlleval, an I- that continues nothing begins one."""
    spans: list[tuple[int, int, str]] = []
    open_type = None
    for position, tag in enumerate(tags):
        prefix, _, entity_type = tag.partition("-")
        if prefix in ("I", "E", "L") and entity_type == open_type:
            spans[-1] = (spans[-1][0], position, entity_type)
        elif prefix != OUTSIDE:
            spans.append((position, position, entity_type))
        open_type = entity_type if prefix in ("B", "I") else None
    return spans


def _measure(task: Task, metric: str, targets: Sequence, predicted: Sequence) -> float:
    from scipy import stats
    from sklearn import metrics

    if task.kind == "tagging":
        if metric == "f1" and all(map(ENTITY_TAG.fullmatch, task.labels)):
            return _entity_f1(task.labels, targets, predicted)
        targets, predicted = list(chain.from_iterable(targets)), list(chain.from_iterable(predicted))
    if metric == "accuracy":
        return metrics.accuracy_score(targets, predicted)
    if metric == "f1":
        tagged = [index for index, label in enumerate(task.labels) if label != OUTSIDE]
        positive = tagged if task.kind == "tagging" else [1]
        return metrics.f1_score(targets, predicted, labels=positive, average="micro", zero_division=0)
    # A constant, or the output of a diverged model, correlates with nothing.
    if not (_varies(targets) and _varies(predicted)):
        return 0
    if metric == "matthews":
        return metrics.matthews_corrcoef(targets, predicted)
    correlate = {"spearman": stats.spearmanr, "pearson": stats.pearsonr}[metric]
    return correlate(list(map(float, targets)), list(map(float, predicted))).statistic


def _varies(values: Sequence) -> bool:
    array = np.asarray(values, dtype=float)
    return bool(np.isfinite(array).all() and np.ptp(array) > 1e-9 * np.abs(array).max())


def _entity_f1(labels: tuple[str, ...], targets: Sequence, predicted: Sequence) -> float:
    true, found = (
        {(number, span) for number, tags in enumerate(sentences) for span in entities(labels[tag] for tag in tags)}
        for sentences in (targets, predicted)
    )
    return 2 * len(true & found) / max(len(true) + len(found), 1)
