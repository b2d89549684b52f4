"""A study's settings, checked and sorted into what each of its runs is asked to do."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from isoflop.errors import unknown
from isoflop.objectives.catalog import OBJECTIVES
from isoflop.settings import convert, override, require, section
from isoflop.studies.definition import KINDS, Arm, Sources, layered, read_study
from isoflop.studies.manifest import CONTROL, format_flops
from isoflop.studies.results import BUDGET_TOLERANCE
from isoflop.tasks.finetuning import FinetuneConfig
from isoflop.tasks.task import Task
from isoflop.training.devices import set_up
from isoflop.training.recipes import PretrainConfig
from isoflop.training.requests import Request, open_model, request

STUDY_KEYS = ("model", "corpus", "tasks", "budgets", "seeds", "finetune_seeds")
FINETUNE_SEEDS = 1000  # a fine-tuning run's seed is this times the pre-training seed, plus its own
SIZED_TWICE = "The study is sized both by budgets and by steps or tokens. Keep one."


@dataclass(frozen=True)
class Design:
    name: str
    arms: dict[str, Request]
    corpus: Sources
    tasks: Sources
    budgets: tuple[float, ...]  # empty when the arms' size is given in steps or tokens
    seeds: tuple[int, ...]
    finetune_seeds: tuple[int, ...]
    finetune: dict[str, Any]

    def finetune_config(self, task: Task, seed: int = 0, finetune_seed: int = 0) -> FinetuneConfig:
        """`finetune.KEY` holds for every task; `finetune.KIND.KEY` and then `finetune.TASK.KEY` go before it."""
        general = {key: value for key, value in self.finetune.items() if "." not in key}
        settings = layered(general, section(self.finetune, task.kind), section(self.finetune, task.name))
        return override(FinetuneConfig(), settings | {"seed": FINETUNE_SEEDS * seed + finetune_seed})

    def check_tasks(self, names: Sequence[str]) -> None:
        known = {*KINDS, *names}
        for key in self.finetune:
            if "." in key and key.rpartition(".")[0] not in known:
                raise unknown("task or kind of task", key.rpartition(".")[0], known)

    def ladder(self, configs: Mapping[str, PretrainConfig]) -> dict[float, dict[str, PretrainConfig]]:
        """Each budget's sized arms. Refuses a budget at which they would not spend alike."""
        rungs = {
            budget: {name: replace(config, budget=budget, tokens=None, steps=None) for name, config in configs.items()}
            for budget in self.budgets
        } or {max(config.flops for config in configs.values()): dict(configs)}
        for budget, arms in rungs.items():
            spent = {name: config.flops for name, config in arms.items()}
            amounts = ", ".join(f"{name} {format_flops(flops)}" for name, flops in spent.items())
            cure = "Raise the budget or lower the batch." if self.budgets else "Give budgets in FLOPs."
            require(
                min(spent.values()) >= max(spent.values()) * (1 - BUDGET_TOLERANCE),
                f"In whole steps, the arms' FLOPs at {format_flops(budget)} are over 1% apart ({amounts}). {cure}",
            )
        return rungs


def paths(sources: Sources, folder: Path) -> list[str | Path]:
    if callable(sources):
        return list(sources(folder))
    return [sources] if isinstance(sources, str | Path) else list(sources)


def design(
    source: str | Path, overrides: Mapping[str, Any] | None, corpus: Sources | None, tasks: Sources | None
) -> Design:
    overrides = overrides or {}
    set_up(convert("deterministic", overrides.get("deterministic", False), bool))  # the study file may start JAX
    name, arms, settings = read_study(source, overrides)
    set_up(convert("deterministic", settings.get("deterministic", False), bool))
    require(CONTROL not in map(str.lower, arms), f"'{CONTROL}' names the arm without pre-training. Rename yours.")
    for key, plural in {"seed": "seeds", "budget": "budgets", "finetune.seed": "finetune_seeds"}.items():
        given = key in settings or any(key in arm.overrides for arm in arms.values())
        require(not given, f"A study takes {plural}, a list for all its arms, in place of {key}.")
    for key in ("sweep", "tune"):
        given = key in settings or bool(section(settings, key))
        require(not given, f"A study has no {key}. Write an arm for each value, as in arm('mlm', {{KEY: VALUE}}).")
    own = {key: settings.pop(key, ()) for key in STUDY_KEYS}
    sized = "steps" in settings or "tokens" in settings
    require(not sized or not convert("budgets", own["budgets"], tuple[float, ...]), SIZED_TWICE)
    budgets = () if sized else _distinct("budgets", own["budgets"], float)
    require(all(budget > 0 for budget in budgets), "Budgets must be above 0. Every study has its control already.")
    seeds, finetune_seeds = (_distinct(key, own[key], int) for key in ("seeds", "finetune_seeds"))
    require(all(0 <= seed < FINETUNE_SEEDS for seed in finetune_seeds), "finetune_seeds must lie between 0 and 999.")

    finetune = section(settings, "finetune")
    for key, value in finetune.items():
        override(FinetuneConfig(), {key.rpartition(".")[2]: value})
    for key in section(settings, "arms"):
        if not any(key.startswith(f"{arm}.") for arm in arms):
            raise unknown("arm", key.partition(".")[0], arms)
    shared = {key: value for key, value in settings.items() if not key.startswith(("finetune.", "arms."))}

    requests, opener = {}, cache(open_model)
    for label, arm in arms.items():
        chosen = _applicable(shared, arm, arms) | dict(arm.overrides) | section(settings, f"arms.{label}")
        model = chosen.pop("model", own["model"])
        require(sized or not chosen.keys() & {"steps", "tokens"}, SIZED_TWICE)
        requests[label] = request(model, arm.objective, chosen, STUDY_KEYS, opener)
        for seed in seeds:
            replace(requests[label].config, seed=seed)  # checks it
    conventions = {asked.config.convention for asked in requests.values()}
    require(len(conventions) == 1, "The arms count FLOPs by different conventions. Set one for the whole study.")
    corpus, tasks = own["corpus"] if corpus is None else corpus, own["tasks"] if tasks is None else tasks
    return Design(name, requests, corpus, tasks, budgets, seeds, finetune_seeds, finetune)


def _distinct(key: str, value: Any, kind: type) -> tuple:
    values = convert(key, value, tuple[kind, ...])  # type: ignore[valid-type]
    require(values, f"The study has no {key}. Give some, as in {key}={'1e13,4e13' if kind is float else '0,1,2'}.")
    require(len(set(values)) == len(values), f"{key} holds a value twice. Give each once.")
    return tuple(sorted(values))


def _applicable(shared: Mapping[str, Any], arm: Arm, arms: Mapping[str, Arm]) -> dict[str, Any]:
    """The study's settings, less those of other arms' objectives."""

    def settings(arm: Arm) -> set[str]:
        objective = OBJECTIVES.get(arm.objective) if isinstance(arm.objective, str) else arm.objective
        fields = dataclasses.fields(objective) if dataclasses.is_dataclass(objective) else ()
        return {f"objective.{field.name}" for field in fields}

    foreign = set().union(*map(settings, arms.values())) - settings(arm)
    return {key: value for key, value in shared.items() if key not in foreign}
