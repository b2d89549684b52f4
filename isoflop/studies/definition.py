"""What a study file is written with, and how it is read."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from ml_collections import ConfigDict

from isoflop.errors import UserError, unknown
from isoflop.models.config import ModelConfig
from isoflop.objectives.base import Objective
from isoflop.settings import convert, flatten, require
from isoflop.tasks.task import Kind

SHIPPED = "isoflop.experiments"
KINDS = get_args(Kind)
STUDY_KEYS = ("model", "corpus", "tasks", "budgets", "seeds", "finetune_seeds", "sweep", "tune", "tune_at")
SIZES = ("budgets", "tokens", "steps", "epochs")

# What `Corpus` or `load_tasks` takes, or a function that writes the data under the folder it is given and returns that.
Sources = Any


@dataclass(frozen=True)
class Arm:
    objective: str | Objective
    overrides: Mapping[str, Any] = field(default_factory=dict)


def arm(objective: str | Objective, overrides: Mapping[str, Any] | None = None) -> Arm:
    """One way of pre-training. An objective given by name takes its settings from the model's recipe."""
    return Arm(objective, flatten(overrides or {}))


def study(model: str | ModelConfig, corpus: Sources = (), tasks: Sources = ()) -> ConfigDict:
    """A study to fill in. `model` is a preset, or a trained model whose pre-training the arms continue."""
    config = _section()
    config.model, config.corpus, config.tasks = model, corpus, tasks
    config.budgets, config.seeds, config.finetune_seeds = [], [0, 1, 2], [0]
    config.arms, config.overrides = {}, {}
    config.sweep, config.tune, config.tune_at = {}, {}, "each"
    config.objective, config.tokenizer = _section(), _section()
    config.optimizer, config.finetune = _section("schedule"), _section(*KINDS)
    return config


def _section(*inner: str) -> ConfigDict:
    return ConfigDict({name: _section() for name in inner}, type_safe=False, convert_dict=False)


def read_study(source: str | Path, overrides: Mapping[str, Any]) -> tuple[str, dict[str, Arm], dict[str, Any]]:
    """A study's name, its arms, and all its other settings by dotted key, with `overrides` on top.

    An override named like a parameter of the file's `get_config` is passed to it.
    """
    with _blamed_on(source):
        module = _import(source)
        require(hasattr(module, "get_config"), f"{source} is not a study: it has no function get_config().")
        parameters = inspect.signature(module.get_config).parameters
        given = [key for key in overrides if key in parameters]
        config = module.get_config(**{key: _like(key, overrides[key], parameters[key].default) for key in given})
    require(isinstance(config, ConfigDict), f"get_config() in {source} must return the config that study() gave it.")
    settings = {key: value.to_dict() if isinstance(value, ConfigDict) else value for key, value in config.items()}
    named = settings.pop("arms", None)
    require(
        named and isinstance(named, Mapping),
        f'{source} has no named arms. Add some, as in config.arms = {{"mlm": arm("mlm")}}.',
    )
    arms = {str(key): value if isinstance(value, Arm) else arm(value) for key, value in named.items()}
    written = dotted(settings.pop("overrides", {}))
    others = {key: value for key, value in overrides.items() if key not in given}
    return Path(source).stem, arms, layered(dotted(settings), written, others)


def dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, apart from those whose value is itself a mapping."""
    whole = {key: settings[key] for key in ("corpus", "sweep", "tune") if key in settings}
    return flatten({key: (None if key in whole else value) for key, value in settings.items()}) | whole


def listed(sources: Sources, folder: Path) -> Any:
    """A list of sources, or a mapping of them to their weights."""
    sources = sources(folder) if callable(sources) else sources
    if hasattr(sources, "items"):
        return dict(sources.items())
    return list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later settings go before earlier ones, and a later size replaces an earlier one in any unit."""
    settings: dict[str, Any] = {}
    for layer in layers:
        for prefix, dot, name in (key.rpartition(".") for key in layer):
            for unit in SIZES if name in SIZES and prefix != "objective" else ():
                settings.pop(f"{prefix}{dot}{unit}", None)
        settings |= layer
    return settings


def _like(key: str, value: Any, default: Any) -> Any:
    """Text from the command line, as the type of the parameter's default."""
    return convert(key, value, type(default)) if isinstance(value, str) else value


@contextmanager
def _blamed_on(source: str | Path) -> Iterator[None]:
    """An error in a study file becomes one message with the file's line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if Path(frame.filename) == Path(source)]
        raise UserError(f"{source}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error


def _import(source: str | Path) -> ModuleType:
    path = Path(source)
    if path.suffix != ".py":
        shipped = [module.name for module in pkgutil.iter_modules(importlib.import_module(SHIPPED).__path__)]
        if str(source) not in shipped:
            raise unknown("study", str(source), shipped)
        return importlib.import_module(f"{SHIPPED}.{source}")
    if not path.is_file():
        raise UserError(f"The study file {path} does not exist.")
    specification = importlib.util.spec_from_file_location(f"isoflop_study_{path.stem}", path.resolve())
    assert specification
    module = importlib.util.module_from_spec(specification)
    sys.modules[specification.name] = module  # dataclasses look their module up by name
    sys.path.append(str(path.resolve().parent))  # as a script may, a study may import the files beside it
    # Compiled afresh, since cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module
