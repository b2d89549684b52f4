"""Scores a trained model on a task, and has it answer new rows."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from isoflop.errors import UserError
from isoflop.pretrained import Model
from isoflop.settings import keys, override, require
from isoflop.tasks.description import Place, TaskSource, as_source
from isoflop.tasks.description import task as describe
from isoflop.tasks.dev_scores import dev_scores, sampled, say_cut
from isoflop.tasks.inputs import prediction_file, read_inputs, write_predictions
from isoflop.tasks.kinds import KINDS, Inputs, Prediction, Predictor, ReadingConfig, kind_of
from isoflop.tasks.prompts import PLAIN, fill, is_default, placeholders
from isoflop.tasks.sources import load_task
from isoflop.tasks.task import Kind
from isoflop.training.devices import Execution, split_execution
from isoflop.training.loading import load

logger = logging.getLogger(__name__)


def evaluate(
    model: Model | Place, task: Place | TaskSource, overrides: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """The model's scores on the task's dev splits, without training. `task` is whatever `finetune` takes."""
    predictor, config, templates = _open(model, overrides)
    source = as_source(task)
    if predictor.kind == "text_to_text":
        source = replace(source, kind=source.kind or "text_to_text")
    loaded = load_task(source, for_training=False)
    require(
        loaded.kind == predictor.kind,
        f"{loaded.name} needs {KINDS[loaded.kind].name}, and this model has {KINDS[predictor.kind].name}. "
        "Train it on the task with `isoflop finetune`, or give --kind if the task was misread.",
    )
    were_for_another = (source.target or loaded.glue) and all(map(is_default, templates))
    has_own = source.template or loaded.parts or str(source).lower().endswith(".toml") or were_for_another
    if templates and templates != loaded.templates and not has_own:
        loaded = load_task(replace(source, template=_announced(templates)), for_training=False)
    return dev_scores(predictor, sampled(loaded, config.max_dev_rows))


def predict(
    model: Model | Place,
    rows: Place | Sequence[str | Sequence[str]],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: Place | None = None,
    submission: bool = False,
    **options: Any,
) -> list[Prediction]:
    """A prediction for each row, in order. `rows` is a file, or a list of texts, of pairs or of lists of words.

    `options` say how to read the file (see `read_inputs`). Its predictions are also written to `out`, if that is
    given, and as GLUE's `submission` if that is asked for.
    """
    return predict_rows(model, rows, overrides, out, submission, options)[1]


def predict_rows(
    model: Model | Place,
    rows: Place | Sequence[str | Sequence[str]],
    overrides: Mapping[str, Any] | None,
    out: Place | None,
    submission: bool,
    options: Mapping[str, Any],
) -> tuple[Inputs, list[Prediction]]:
    """`predict`, with the inputs that the model was given."""
    require(out or not submission, "A submission is a file. Give --out, the folder to write it to.")
    predictor, config, templates = _open(model, overrides)
    require(not config.max_dev_rows, "predict answers every row. Leave out max_dev_rows.")
    has_own = options.keys() & {"template", "target"} or ("glue" in options and all(map(is_default, templates)))
    if templates and not has_own:
        options = {**options, "template": _announced(templates)}
    if isinstance(rows, str | PathLike):
        file = read_inputs(rows, predictor.kind, **options)
        inputs, name = file.inputs, file.path.name
        if out:
            prediction_file(out, file, submission)
    else:
        require(not out and options.keys() <= {"template"}, "A list of rows takes no option but template. Give a file.")
        inputs, name = _listed(rows, predictor.kind, describe(**options).template), "predict"
    predictions, cut = predictor.predict(inputs)
    say_cut(name, cut, len(inputs), "rows", predictor.reading)
    if out:
        logger.info(f"Wrote {len(inputs):,} predictions to {write_predictions(out, file, predictions, submission)}")
    return inputs, predictions


def _listed(rows: Sequence[str | Sequence[str]], kind: Kind, templates: Sequence[str]) -> list[tuple[str, ...]]:
    is_tagged = kind == "tagging"
    inputs: list[tuple[str, ...]] = []
    for number, row in enumerate(rows, start=1):
        texts = (row.split() if is_tagged else [row]) if isinstance(row, str) else row
        is_text = isinstance(texts, Iterable) and all(isinstance(text, str) for text in texts)
        require(is_text and not isinstance(row, Mapping), f"Row {number} is {row!r}. Give a text, or a tuple of texts.")
        inputs.append(tuple(texts))
    counts = {len(texts) for texts in inputs}
    if kind == "text_to_text":
        require(len(counts) < 2, "The rows have different numbers of texts. Give each the same number.")
        columns = [name for name in placeholders(templates) if not re.fullmatch(r"text\d*", name)]
        require(
            len(columns) <= min(counts, default=len(columns)), f"The template needs {', '.join(columns)} in each row."
        )
        return fill(templates or [PLAIN], inputs, columns)
    require(not templates, "Only a model that writes text takes a template. Leave it out.")
    require(kind != "question_answering" or counts <= {2}, "Give each row as a pair: the question and its passage.")
    require(is_tagged or counts <= {1} or counts == {2}, "Give one text for every row, or a pair for every row.")
    return inputs


def _announced(templates: tuple[str, ...]) -> tuple[str, ...]:
    logger.info(f"Prompts are made as in the run, by {' or '.join(map(repr, templates))}; --template changes that")
    return templates


def _open(
    model: Model | Place, overrides: Mapping[str, Any] | None
) -> tuple[Predictor, ReadingConfig, tuple[str, ...]]:
    """The model with its settings, and any templates that it was fine-tuned with."""
    execution, rest = split_execution(overrides or {})
    execution = replace(execution, precision="bf16" if execution.precision == "bf16" else "float32")
    config = override(ReadingConfig(), rest, elsewhere=keys(Execution()))
    trained, stored = open_trained(model)
    kind = kind_of(trained)
    if kind is None:
        raise UserError("This model has no head for a task yet. Train one with `isoflop finetune`.")
    default = KINDS[kind].reading
    default = default if default.stride else replace(default, length=trained.config.max_length)
    default = replace(default, **{name: stored[name] for name in keys(default) if name in stored})
    predictor = Predictor(trained, kind, config.reading(default, trained.config, kind), execution)
    return predictor, config, tuple(stored.get("templates", ()))


def open_trained(model: Model | Place) -> tuple[Model, Mapping[str, Any]]:
    """The model, and the record of the fine-tuning run that made it, if one did."""
    trained = model if isinstance(model, Model) else load(model if isinstance(model, str | Path) else Path(model))
    return trained, trained.finetuning
