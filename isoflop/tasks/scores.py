"""A task's official metrics, as fractions."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean

import numpy as np

from isoflop.tasks import text_scores
from isoflop.tasks.labels import fold
from isoflop.tasks.prompts import label_words
from isoflop.tasks.task import Task

OUTSIDE = "O"
ENTITY_TAG = re.compile(r"O|[BIESLU](-.+)?")  # BIO, and BIOES and BILOU, which also mark where an entity ends


def score(task: Task, predictions: Mapping[str, Sequence]) -> dict[str, float]:
    """Scores predictions for each dev split, given in the form of its targets; answers and generations as strings.

    The main split's keys are the metrics' names. Those of further splits get a suffix: `accuracy_mismatched`.
    A mixture has the `mean` of its parts' main metrics, then each part's with its name as a suffix.
    """
    if task.parts:
        return _score_mixture(task, predictions)
    if task.original:
        read = {name: _from_text(task.original, name, predictions[name]) for name in task.dev}
        return score(replace(task.original, dev={name: task.original.dev[name] for name in task.dev}), read)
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


def _score_mixture(task: Task, predictions: Mapping[str, Sequence]) -> dict[str, float]:
    scores: dict[str, float] = {}
    mains = []
    for part in task.parts:
        main = next(iter(part.dev))
        own = score(replace(part, dev={main: part.dev[main]}), {main: predictions[part.name]})
        scores |= {f"{metric}_{part.name}": value for metric, value in own.items()}
        mains.append(own[part.metrics[0]])
    return {"mean": fmean(mains)} | scores


def _from_text(task: Task, split: str, texts: Sequence[str]) -> Sequence:
    """Generated answers as the task's own predictions. One that cannot be read is wrong, as in T5's scoring."""
    targets = task.dev[split].targets
    if task.kind == "question_answering":
        return texts
    if task.kind == "similarity":
        lowest = min(0, *targets)
        return [_number(text, otherwise=lowest - 1) for text in texts]
    indices = {fold(word): index for index, word in enumerate(label_words(task))}
    is_binary = len(task.labels) == 2 and task.glue  # GLUE's F1 and Matthews correlation know only two classes
    return [
        indices.get(fold(text), 1 - target if is_binary else -1) for text, target in zip(texts, targets, strict=True)
    ]


def _number(text: str, otherwise: float) -> float:
    try:
        return float(text) if math.isfinite(float(text)) else otherwise
    except ValueError:
        return otherwise


def _measure(task: Task, metric: str, targets: Sequence, predicted: Sequence) -> float:
    if task.kind == "question_answering":
        return text_scores.squad(metric, [[text for _, text in answers] for answers in targets], predicted)
    if task.kind == "text_to_text":
        if metric == "bleu":
            return text_scores.bleu(targets, predicted)
        return (text_scores.rouge if metric.startswith("rouge") else text_scores.squad)(metric, targets, predicted)
    return _measure_labels(task, metric, targets, predicted)


def _measure_labels(task: Task, metric: str, targets: Sequence, predicted: Sequence) -> float:
    if task.kind == "tagging":
        if metric == "f1" and all(map(ENTITY_TAG.fullmatch, task.labels)):
            return _entity_f1(task.labels, targets, predicted)
        targets, predicted = list(chain.from_iterable(targets)), list(chain.from_iterable(predicted))
    true, found = np.asarray(targets), np.reshape(predicted, len(targets))
    if task.kind != "similarity" and (found.dtype.kind not in "biuf" or np.any(found != found // 1)):
        raise ValueError(f"The predictions for {task.name} must be the numbers of its labels.")
    if metric == "accuracy":
        return np.mean(true == found)
    if metric == "macro_f1":
        return fmean(_f1(true, found, [label]) for label in np.unique(true))
    if metric == "f1":
        tagged = [index for index, label in enumerate(task.labels) if label != OUTSIDE]
        return _f1(true, found, tagged if task.kind == "tagging" else [1])
    from scipy import stats  # these two take longer to import than a small model takes to fine-tune
    from sklearn import metrics

    # A constant, or the output of a diverged model, correlates with nothing.
    if not (_varies(targets) and _varies(predicted)):
        return 0
    if metric == "matthews":
        return metrics.matthews_corrcoef(targets, predicted)
    correlate = {"spearman": stats.spearmanr, "pearson": stats.pearsonr}[metric]
    return correlate(list(map(float, targets)), list(map(float, predicted))).statistic


def _f1(true: np.ndarray, found: np.ndarray, positive: list[int]) -> float:
    wanted = np.isin(true, positive)
    return 2 * np.sum(wanted & (true == found)) / max(wanted.sum() + np.isin(found, positive).sum(), 1)


def _varies(values: Sequence) -> bool:
    array = np.asarray(values, dtype=float)
    return bool(np.isfinite(array).all() and np.ptp(array) > 1e-9 * np.abs(array).max())


def _entity_f1(labels: tuple[str, ...], targets: Sequence, predicted: Sequence) -> float:
    names = dict(enumerate(labels))  # a model's tag that the task lacks begins an entity that is not there
    true, found = (
        {(row, span) for row, tags in enumerate(sentences) for span in entities(names.get(tag, "S-?") for tag in tags)}
        for sentences in (targets, predicted)
    )
    return 2 * len(true & found) / max(len(true) + len(found), 1)
