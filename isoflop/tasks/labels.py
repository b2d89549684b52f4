"""Labels as people write them: the spellings of one class, numbers in any locale, and a model's names for them."""

import logging
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from isoflop.errors import UserError
from isoflop.tasks.glue import GLUE
from isoflop.tasks.task import Task

NUMERAL = re.compile(r"[-+−]?(\d[\d.,\s'’]*|[.,]\d+)(e[-+]?\d+)?\s?%?", re.IGNORECASE)
THOUSANDS = {mark: re.compile(rf"[-+−]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d+)?") for mark in ".,"}

logger = logging.getLogger(__name__)


def tidy(label: str) -> str:
    """pandas writes 1 as 1.0, NumPy as 1.000e+00, and Excel writes true as TRUE."""
    label = re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", " ".join(unicodedata.normalize("NFC", label).split()))
    if re.fullmatch(r"-?\d(\.\d+)?e\+0?\d", label, re.IGNORECASE) and float(label).is_integer():
        return str(int(float(label)))
    return label.lower() if label.lower() in ("true", "false") else label


def fold(label: str) -> str:
    """What all spellings of a label have in common."""
    return re.sub(r"(?<=\w\w)\.$", "", tidy(unicodedata.normalize("NFKC", label)).casefold()).replace("_", " ")


def classes(counts: Mapping[str, int]) -> tuple[str, ...]:
    """Sorted, and each in its commonest spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in sorted(counts.items(), reverse=True):
        spellings[fold(label)][tidy(label)] += count
    for found in spellings.values():
        if len(found) > 1:
            logger.info(f"The labels {', '.join(map(repr, found))} are taken for one class.")
    return tuple(sorted(found.most_common(1)[0][0] for found in spellings.values()))


def numbers(labels: Iterable[str], decimal: str | None, separator: str | None) -> dict[str, float]:
    """The value of each label that is a number. The whole column decides whether a comma is the decimal mark."""
    numerals = [label for label in labels if NUMERAL.fullmatch(label)]
    commas = [label for label in numerals if "," in label]
    if commas and not decimal:
        if any(label.rfind(",") > label.rfind(".") and not _is_grouped(label, ",") for label in commas):
            decimal = ","
        elif not any("." in label for label in numerals):
            if separator != ";":
                raise UserError(
                    f"In the label {commas[0]}, is the comma a decimal mark? Give --decimal , or --decimal ."
                )
            decimal = ","
    values = {label: _number(label, "." if decimal == "," else ",") for label in numerals}
    return {label: value for label, value in values.items() if math.isfinite(value)}


def rename(task: Task, written: Sequence[str]) -> Task:
    """Applies `--labels`: each of `written` is OLD=NEW, or the name of the label that is its position."""
    if not task.labels:
        raise UserError(f"--labels names classes or tags, and {task.name} has none. Leave it out, or give --kind.")
    pairs = [entry.split("=", 1) if "=" in entry else (str(index), entry) for index, entry in enumerate(written)]
    new = {fold(old): name.strip() for old, name in pairs}
    keys = (map(fold, spellings(task, index)) for index in range(len(task.labels)))
    found = [next((new[key] for key in spelt if key in new), None) for spelt in keys]
    renamed = tuple(name or label for name, label in zip(found, task.labels, strict=True))
    is_partial = not all(found) and not all("=" in entry for entry in written)
    if not any(found) or is_partial or len(set(renamed)) < len(renamed):
        raise UserError(
            f"--labels {','.join(written)} does not give the labels {listed(task.labels)} different names. "
            f"Write OLD=NEW for each, as in --labels {task.labels[0]}=NAME."
        )
    return replace(task, labels=renamed, glue=None)


def spellings(task: Task, index: int) -> list[str]:
    """A class's name, GLUE's name for it, and its number where GLUE's files write that."""
    if not task.glue:
        return [task.labels[index]]
    layout = GLUE[task.glue]
    return [task.labels[index], layout.labels[index], *([str(index)] if layout.numbered else [])]


def match_labels(task: Task, model_labels: Sequence[str]) -> list[int]:
    """The task's index of each of a model's labels. Those that the task lacks are numbered on from its last."""
    positions: dict[str, int] = {}
    for spell in (str, fold, lambda label: re.sub(r"^label (\d+)$", r"\1", fold(label))):
        positions = {spell(label): position for position, label in enumerate(model_labels)} | positions
    matched: dict[int, int] = {}
    for index in range(len(task.labels)):
        keys = [key for label in spellings(task, index) for key in (label, fold(label)) if key in positions]
        if keys:
            matched.setdefault(positions[keys[0]], index)
    missing = [task.labels[index] for index in sorted(set(range(len(task.labels))) - set(matched.values()))]
    if missing:
        example = ",".join(f"{label}=NAME" for label in missing[:3])
        raise UserError(
            f"The model's labels ({listed(model_labels)}) do not include {task.name}'s {listed(missing)}. "
            f"Give the model's name for each, as in --labels {example}, or fine-tune the model on this task."
        )
    extra = iter(range(len(task.labels), len(model_labels)))
    return [matched[position] if position in matched else next(extra) for position in range(len(model_labels))]


def with_model_labels(task: Task, model_labels: Sequence[str]) -> Task:
    """The task with a name for every index that `match_labels` gives, which entity F1 needs to be exact."""
    indices = match_labels(task, model_labels)
    extra = [label for label, index in zip(model_labels, indices, strict=True) if index >= len(task.labels)]
    return replace(task, labels=(*task.labels, *extra), glue=None) if extra else task


def listed(labels: Sequence[str]) -> str:
    return ", ".join(labels[:10]) + (f" and {len(labels) - 10:,} more" if len(labels) > 10 else "")


def _is_grouped(label: str, mark: str) -> bool:
    match = THOUSANDS[mark].fullmatch(label)
    return bool(match) and not (match[2] or "").startswith(mark)  # type: ignore[index]


def _number(label: str, grouping: str) -> float:
    if grouping in label and _is_grouped(label, grouping):
        label = label.replace(grouping, "")
    elif grouping == "," and "," in label:
        return math.nan
    try:
        value = float(re.sub(r"[\s'’](?=\d{3})|\s?%", "", label).replace("−", "-").replace(",", "."))
    except ValueError:
        return math.nan
    return value / 100 if label.endswith("%") else value
