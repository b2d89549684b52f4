"""Commands on a model and a task."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import isoflop
from isoflop.cli.parser import MODEL, OVERRIDE, Commands
from isoflop.cli.printing import Result, fields, table
from isoflop.cli.task_flags import add_input_flags, add_task_flags, input_options, task_source

SHOWN_CHARACTERS = 100  # of a row's input


def register(commands: Commands) -> None:
    tuning = commands.add(finetune, "fine-tune a model on a task and score it", out=True, overrides=OVERRIDE)
    scoring = commands.add(evaluate, "score a model on a task, without training", overrides=OVERRIDE)
    predicting = commands.add(predict, "give each row of a file its label, tags, span or text", overrides=OVERRIDE)
    for parser in (tuning, scoring, predicting):
        parser.add_argument("model", help=MODEL)
    add_task_flags(tuning, training=True)
    add_task_flags(scoring, training=False)
    predicting.add_argument("file", help="a table, SQuAD's JSON, CoNLL, or one text a line")
    predicting.add_argument("--out", metavar="FILE", help="a .csv, .tsv, .jsonl, .json or .txt file to write")
    predicting.add_argument("--submission", action="store_true", help="write GLUE's file for the task into --out")
    add_input_flags(predicting)


def finetune(options: Namespace) -> Result:
    result = isoflop.finetune(options.model, task_source(options), options.out, options.overrides)
    return result, fields({"state": result["state"], "steps": result["steps"]} | _points(result["metrics"]))


def evaluate(options: Namespace) -> Result:
    metrics = isoflop.evaluate(options.model, task_source(options), options.overrides)
    return metrics, fields(_points(metrics))


def predict(options: Namespace) -> Result:
    from isoflop.tasks.evaluation import predict_rows  # which imports JAX

    asked = (options.overrides, options.out, options.submission, input_options(options))
    inputs, predictions = predict_rows(options.model, options.file, *asked)
    if options.out or options.json:
        return predictions, None
    names = [name for name in predictions[0] if name not in ("probabilities", "words", "start")]
    between = " " if "words" in predictions[0] else " | "
    rows = (
        [_shortened(between.join(texts)), *(_cell(prediction[name]) for name in names)]
        for texts, prediction in zip(inputs, predictions, strict=True)
    )
    return predictions, table(["input", *names], rows)


def _points(metrics: Mapping[str, float]) -> dict[str, str]:
    is_loss = {name: name.startswith("answer_loss") for name in metrics}
    return {name: f"{value:.3f}" if is_loss[name] else f"{100 * value:.1f}" for name, value in metrics.items()}


def _cell(value: Any) -> str:
    return " ".join(value) if isinstance(value, list) else f"{value:.3f}" if isinstance(value, float) else value


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…"
