"""The flags that name a task, or the rows to predict, and settle how their files are read."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from isoflop.settings import convert, require
from isoflop.tasks.description import TaskSource, mixture, task

FILE_FLAGS: dict[str, dict[str, Any]] = {
    "text": {"nargs": "+", "metavar": "COL", "help": "the column of the text, or the two of a pair, by name or number"},
    "template": {"action": "append", "help": "a prompt with {column} placeholders; if repeated, each row draws one"},
    "source": {"metavar": "LANG", "help": "the language to translate from, such as en"},
    "target": {"metavar": "LANG", "help": "the language to translate to"},
    "separator": {"metavar": "CHAR", "help": "between cells, such as ';' or tab"},
    "quotes": {"choices": ["csv", "none"], "help": "whether quotes enclose cells, or are text"},
    "encoding": {"help": "such as cp1251 or shift_jis"},
}
LABEL_FLAGS: dict[str, dict[str, Any]] = {
    "dev": {"metavar": "FILE", "help": "the rows to score"},
    "label": {"metavar": "COL", "help": "the column of the label"},
    "kind": {"help": "classification, similarity, tagging, question_answering or text_to_text; by default, inferred"},
    "labels": {"metavar": "NAMES", "help": "renames labels: neg=negative,pos=positive, or the names of 0,1,..."},
    "decimal": {"metavar": "MARK", "help": "the decimal mark of the labels: '.' or ','"},
    "dev_share": {"metavar": "SHARE", "help": "of the rows, held out where there is no dev file (0.1)"},
    "split_seed": {"metavar": "N", "help": "chooses those rows (0)"},
}
WEIGHTED = re.compile(r"(.+):(-?[\d.]+(?:e-?\d+)?)")


def add_task_flags(parser: ArgumentParser, training: bool) -> None:
    group = parser.add_argument_group("the task")
    places = "a file, a task's folder, glue/NAME or a mixture's TOML file; repeat it to mix tasks"
    group.add_argument("--task", action="append", metavar="PATH[:WEIGHT]", help=places)
    use = (
        "the rows to train on" if training else "with no --dev, scores the rows that fine-tuning held out of this file"
    )
    group.add_argument("--train", metavar="FILE", help=use)
    for name, settings in (LABEL_FLAGS | FILE_FLAGS).items():
        group.add_argument(f"--{name.replace('_', '-')}", **settings)


def task_source(options: Namespace) -> TaskSource:
    given = _given(options, ["train", *LABEL_FLAGS, *FILE_FLAGS])
    places = options.task or []
    require(places or options.train or options.dev, "No task is named. Give --task, or --train and --dev.")
    require(len(places) < 2 or not options.dev, "--dev belongs to one task. Describe the mixture in a TOML file.")
    parts = {}
    for place in places:
        match = None if Path(place).exists() else WEIGHTED.fullmatch(place)
        part = task(match[1] if match else place, **given)
        require(part not in parts, f"--task {part} is given twice. Keep one, and weigh it as {part}:2.")
        parts[part] = convert(f"The weight of {part}", match[2], float) if match else 1.0
    return mixture(parts) if len(parts) > 1 else next(iter(parts), None) or task(**given)


def add_input_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading the file")
    for name, settings in FILE_FLAGS.items():
        group.add_argument(f"--{name}", **settings)
    group.add_argument("--glue", metavar="NAME", help="the GLUE task of a file whose folder is not named after it")


def input_options(options: Namespace) -> dict[str, Any]:
    """The keyword arguments of `read_inputs`."""
    return _given(options, [*FILE_FLAGS, "glue"])


def _given(options: Namespace, names: list[str]) -> dict[str, Any]:
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if "template" in given:  # a line break is hard to type in a shell
        given["template"] = [template.replace(r"\n", "\n") for template in given["template"]]
    return given
