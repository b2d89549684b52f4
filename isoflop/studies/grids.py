"""`sweep` and `tune`: from a grid or a list to its points, and what their values are called."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from isoflop.files import digest
from isoflop.models.config import ModelConfig
from isoflop.settings import require, section, to_record
from isoflop.studies.definition import dotted
from isoflop.studies.manifest import Value, format_value

logger = logging.getLogger(__name__)

Point = dict[str, Any]

MOST_POINTS = 10_000
NOT_VARIED = {
    **dict.fromkeys(("budget", "budgets"), "List them in budgets."),
    **dict.fromkeys(("seed", "seeds"), "List them in seeds."),
    **dict.fromkeys(("finetune.seed", "finetune_seeds"), "List them in finetune_seeds."),
    **dict.fromkeys(("objective", "arms"), "Write an arm for each objective."),
    "tasks": "Every run is scored on all the tasks.",
    "convention": "A study counts FLOPs in one way.",
}


def points(name: str, settings: Mapping[str, Any], fixed: Collection[str]) -> list[Point]:
    """The points of `settings[name]`, crossed with each axis `name.KEY`. The command line has `fixed` some keys."""
    written, axes = settings.get(name) or {}, section(settings, name)
    for key in axes:
        require(key not in fixed, f"{key} is given both one value and a list in {name}.{key}. Keep one.")
    listed: list[Point] = [{}]
    if isinstance(written, Mapping):
        axes = dotted(written) | axes
    elif str(written).lower() != "none":
        require(
            isinstance(written, list | tuple) and all(isinstance(point, Mapping) for point in written),
            f'{name} must be a grid, as in {{"batch": [16, 32]}}, or a list, as in [{{"batch": 16}}, {{"batch": 32}}].',
        )
        listed = list(map(dotted, written))
    for key in (key for key in keys_of([*listed, axes]) if key in fixed):
        logger.warning(f"{key} is given on the command line, so the study's {name} does not vary it.")
    listed = [{key: value for key, value in point.items() if key not in {*fixed, *axes}} for point in listed]
    axes = {key: _values(f"{name}.{key}", values) for key, values in axes.items() if key not in fixed}
    require_few(len(listed) * math.prod(map(len, axes.values())))
    found = [point | dict(zip(axes, values, strict=True)) for point in listed for values in product(*axes.values())]
    for key in keys_of(found):
        cure = NOT_VARIED.get(bare(key))
        require(not cure, f"{name} cannot vary {key}. {cure}")
    return found


def require_few(count: int) -> None:
    require(count <= MOST_POINTS, f"sweep and tune make {count:,} combinations, and the limit is {MOST_POINTS:,}.")


def keys_of(points: Iterable[Mapping[str, Any]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key for point in points for key in point))


def bare(key: str) -> str:
    """`arms.rtd.batch` sets `batch`."""
    return key.split(".", 2)[-1] if key.startswith("arms.") else key


def plain(value: Any) -> Value:
    """A setting's value for tables. It is the same whether the file or the command line gave it."""
    if isinstance(value, ModelConfig):
        return f"{value.layers}x{value.width} {digest(to_record(value))[:6]}"
    if isinstance(value, Mapping):
        return " + ".join(f"{format_value(plain(weight))} {path}" for path, weight in value.items())
    if isinstance(value, list | tuple):
        return " + ".join(map(str, value))
    if callable(value):
        name = getattr(value, "__name__", "<lambda>")
        require(name != "<lambda>", "A swept function needs a name for the tables. Write it with def.")
        return name
    word = str(value).lower()
    with suppress(ValueError):
        if math.isfinite(number := float(word)):
            return int(number) if number.is_integer() else number
    return {"true": True, "false": False, "none": "none"}.get(word, str(value))  # type: ignore[return-value]


def _values(key: str, given: Any) -> list[Any]:
    if isinstance(given, str):
        values = [value for value in given.split(",") if value]
    else:
        values = list(given) if isinstance(given, Iterable) else [given]
    require(values, f"{key} has no values. Give some, as in {key}=A,B.")
    return values
