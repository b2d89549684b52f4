"""Scores a model on a task's dev splits, for fine-tuning and for `evaluate` alike."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from isoflop.tasks.encoding import Example, Reading
from isoflop.tasks.kinds import Predictor, rows_cut
from isoflop.tasks.labels import match_labels, with_model_labels
from isoflop.tasks.scores import score
from isoflop.tasks.task import Split, Task

logger = logging.getLogger(__name__)


def dev_scores(predictor: Predictor, task: Task, said: set[str] | None = None) -> dict[str, float]:
    """`said` holds the messages that need not be logged again."""
    splits, reading, names = task.dev.values(), predictor.reading, predictor.model.labels
    dev = Split([row for split in splits for row in split.inputs], [row for split in splits for row in split.targets])
    indices: dict[str, int] = {}
    if task.labels:
        indices, task = dict(zip(names, match_labels(task, names), strict=True)), with_model_labels(task, names)
    losses: dict[str, float] = {}
    answered: list[Example] = []
    if task.kind == "text_to_text":
        answered = predictor.encode(dev)
        losses = _answer_losses(task, answered, predictor.outputs(answered))
        # A model that has not learnt to stop is not waited for.
        enough = min(reading.answer_length, 2 * max(example.answer_length for example in answered) + 8)
        predictor = replace(predictor, reading=replace(reading, answer_length=enough))
    predictions, cut = predictor.predict(dev.inputs)
    say_cut(task.name, max(cut, rows_cut(answered)), len(dev.inputs), "dev rows", reading, said)
    answers = [next(iter(prediction.values())) for prediction in predictions]
    if indices:
        answers = [[indices[tag] for tag in each] if isinstance(each, list) else indices[each] for each in answers]
    return score(task, _by_split(task, answers)) | losses


def sampled(task: Task, rows: int | None) -> Task:
    """With at most so many rows in each dev split: the same ones for every model and seed."""
    if not rows:
        return task

    def take(split: Split) -> Split:
        return split.take(sorted(np.random.default_rng(0).permutation(len(split.inputs))[:rows]))

    return replace(
        task,
        dev={name: take(split) for name, split in task.dev.items()},
        original=task.original and sampled(task.original, rows),
        parts=tuple(sampled(part, rows) for part in task.parts),
    )


def say_cut(name: str, cut: int, total: int, rows: str, reading: Reading, said: set[str] | None = None) -> None:
    limit = f"{reading.length} tokens" + f", or their answers to {reading.answer_length}" * bool(reading.beams)
    what = "have their question cut" if reading.stride else f"are cut to {limit}"
    message, said = f"{name}: {cut:,} of {total:,} {rows} {what}", set() if said is None else said
    if cut and message not in said:
        said.add(message)
        logger.warning(message)


def _by_split(task: Task, rows: Sequence) -> dict[str, list]:
    remaining = iter(rows)
    return {name: list(islice(remaining, len(split.inputs))) for name, split in task.dev.items()}


def _answer_losses(task: Task, examples: Sequence[Example], losses: Sequence[np.ndarray]) -> dict[str, float]:
    """Nats for each token of the first references. Of several splits, each one's and their mean."""
    answers = [each[: example.answer_length] for example, each in zip(examples, losses, strict=True)]
    means = {name: float(np.concatenate(rows).mean(dtype=float)) for name, rows in _by_split(task, answers).items()}
    named = {f"answer_loss_{name}": mean for name, mean in means.items() if len(means) > 1}
    return {"answer_loss": sum(means.values()) / len(means)} | named
