"""What a study file is written with, and how it is read."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from isoflop.errors import UserError, unknown
from isoflop.models.config import ModelConfig
from isoflop.objectives.base import Objective
from isoflop.settings import flatten, require

SHIPPED = "isoflop.experiments"

# Paths, or a function that writes the data under the folder it is given and returns their paths.
Sources = str | Path | Sequence[str | Path] | Callable[[Path], Sequence[str | Path]]


@dataclass(frozen=True)
class Arm:
    objective: str | Objective
    overrides: Mapping[str, Any] = field(default_factory=dict)


def arm(objective: str | Objective, overrides: Mapping[str, Any] | None = None) -> Arm:
    """One way of pre-training. An objective given by name takes its settings from the model's recipe."""
    return Arm(objective, flatten(overrides or {}))


def study(model: str | ModelConfig, corpus: Sources = (), tasks: Sources = ()) -> ConfigDict:
    """A study to fill in. `model` is a preset, or a trained model whose pre-training the arms continue."""
    config = ConfigDict(type_safe=False, convert_dict=False)
    config.model, config.corpus, config.tasks = model, corpus, tasks
    config.budgets, config.seeds, config.finetune_seeds = [], [0, 1, 2], [0]
    config.arms, config.overrides = {}, {}
    for name in ("objective", "optimizer", "tokenizer", "finetune"):
        config[name] = ConfigDict(type_safe=False, convert_dict=False)
    return config


def read_study(source: str | Path, overrides: Mapping[str, Any]) -> tuple[str, dict[str, Arm], dict[str, Any]]:
    """A study's name, its arms, and all its other settings by dotted key, with `overrides` on top.

    An override named like a parameter of the file's `get_config` is passed to it.
    """
    name, module = Path(source).stem, _import(source)
    require(hasattr(module, "get_config"), f"{source} is not a study: it has no function get_config().")
    parameters = inspect.signature(module.get_config).parameters
    config = module.get_config(**{key: value for key, value in overrides.items() if key in parameters})
    require(isinstance(config, ConfigDict), f"get_config() in {source} must return the config that study() gave it.")
    settings = {key: value.to_dict() if isinstance(value, ConfigDict) else value for key, value in config.items()}
    arms = {str(key): value if isinstance(value, Arm) else arm(value) for key, value in settings.pop("arms").items()}
    require(arms, f'{source} has no arms. Add some, as in config.arms = {{"mlm": arm("mlm")}}.')
    dotted = flatten(settings.pop("overrides"))
    return name, arms, flatten(settings) | dotted | {key: overrides[key] for key in overrides if key not in parameters}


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
