"""Tasks as text: prompts made from templates, answers as words, and mixtures of such tasks."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from isoflop.errors import UserError
from isoflop.tasks.glue import GLUE
from isoflop.tasks.names import column_key, language
from isoflop.tasks.task import Split, Task

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # a doubled brace is a brace
SUMMARIZE, PLAIN = "summarize: {text}", "{text}"
QUESTION = "question: {text1} context: {text2}"

logger = logging.getLogger(__name__)


def as_text(task: Task, templates: Sequence[str] = ()) -> Task:
    """The task as prompts and answers, by default T5's. Generated answers are scored by its own metrics."""
    if task.kind == "text_to_text":
        return task
    if task.kind == "tagging":
        raise UserError(f"{task.name} is a tagging task, which has no form as text. Fine-tune on it as it is.")
    templates = tuple(templates) or (_default_template(task),)
    words = label_words(task)

    def references(target: object) -> list[str]:
        if isinstance(target, list):
            return [text for _, text in target]
        if isinstance(target, int):
            return [words[target]]
        assert isinstance(target, float)
        return [f"{round(target * 5) / 5:.1f}" if task.glue == "stsb" else f"{float(f'{target:.4g}'):.15g}"]

    def recast(split: Split) -> Split:
        return Split(fill(templates, split.inputs, task.columns, task.glue), list(map(references, split.targets)))

    dev = {name: recast(split) for name, split in task.dev.items()}
    changes = {"labels": (), "symmetric": False, "templates": templates, "original": task}
    return replace(task, kind="text_to_text", train=recast(task.train), dev=dev, **changes)  # type: ignore[arg-type]


def label_words(task: Task) -> tuple[str, ...]:
    return GLUE[task.glue].labels if task.glue else task.labels


def mix(name: str, parts: Sequence[tuple[Task, float]]) -> Task:
    """One task that draws each part in proportion to its weight, whatever the part's size."""
    tasks, total = [as_text(task) for task, _ in parts], sum(weight for _, weight in parts)
    for template, count in Counter(template for task in tasks if task.original for template in task.templates).items():
        if count > 1 and template != QUESTION:
            logger.warning(f"{count} tasks of {name} share the prompt {template!r}. Give each its own template.")
    sizes = [len(task.train.inputs) for task in tasks]
    train = Split(
        [prompt for task in tasks for prompt in task.train.inputs],
        [answer for task in tasks for answer in task.train.targets],
        [weight / total / size for (_, weight), size in zip(parts, sizes, strict=True) for _ in range(size)],
    )
    dev = {task.name: next(iter(task.dev.values())) for task in tasks}
    return Task(name, "text_to_text", (), train, dev, ("mean",), parts=tuple(tasks))


def translate(source: str, target: str) -> str:
    return f"translate {language(source)} to {language(target)}: {{text}}"


def is_default(template: str) -> bool:
    """Whether it is what some task gets without `--template`, and so belongs to that task alone."""
    known = {PLAIN, SUMMARIZE, QUESTION, *(layout.prompt for layout in GLUE.values())}
    return template in known or bool(re.match(r"(translate \w+ to \w+|classify|score)( sentence1)?: \{text", template))


def placeholders(templates: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for template in templates for name in PLACEHOLDER.findall(template) if name))


def fill(
    templates: Sequence[str], inputs: Sequence[tuple[str, ...]], columns: Sequence[str], glue: str | None = None
) -> list[tuple[str, ...]]:
    """Each row's prompt. `{text}` is all its texts, `{text1}` the first, and a column's name that column.

    Of several templates, a row's is drawn by a hash of its texts, so it is the same in every run and split.
    """
    if not inputs:
        return []
    count = len(inputs[0])
    positions = {"text": count} | {f"text{index + 1}": index for index in range(count)}
    for names in (GLUE[glue].hub_texts if glue else (), columns):
        positions |= {column_key(name): index for index, name in enumerate(names)}

    def positional(match: re.Match) -> str:
        if match[1] and column_key(match[1]) not in positions:
            there = ", ".join(f"{{{name}}}" for name in dict.fromkeys([*columns, "text"]))
            raise UserError(f"The template's {match[0]} is not an input. Use {there}, or double a brace that is text.")
        return f"{{{positions[column_key(match[1])]}}}" if match[1] else match[0]

    for template in templates:
        if not placeholders([template]) or re.search("[{}]", PLACEHOLDER.sub("", template)):
            raise UserError(f"The template {template!r} needs a column in braces, like {{text}}, and no lone brace.")
    forms = [PLACEHOLDER.sub(positional, template) for template in templates]

    def prompt(texts: tuple[str, ...]) -> str:
        joined = "\n\n".join(filter(None, texts))
        draw = int.from_bytes(hashlib.sha256(joined.encode()).digest()) if len(forms) > 1 else 0
        return forms[draw % len(forms)].format(*texts, joined)

    return [(prompt(texts),) for texts in inputs]


def _default_template(task: Task) -> str:
    if task.glue:
        return GLUE[task.glue].prompt
    if task.kind == "question_answering":
        return QUESTION
    verb = "classify" if task.kind == "classification" else "score"
    is_pair = len(next(iter(task.dev.values())).inputs[0]) == 2
    return f"{verb} sentence1: {{text1}} sentence2: {{text2}}" if is_pair else f"{verb}: {{text}}"
