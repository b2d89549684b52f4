"""A study's settings, checked and sorted into what each of its runs is asked to do."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from isoflop.errors import unknown
from isoflop.settings import convert, require
from isoflop.studies.definition import KINDS, STUDY_KEYS, Sources, read_study
from isoflop.studies.grids import Point, bare, keys_of, points
from isoflop.studies.manifest import CONTROL
from isoflop.studies.variants import FINETUNE_SEEDS, Setup, Variant, variants
from isoflop.training.devices import set_up
from isoflop.training.requests import Request

TuneAt = Literal["each", "smallest"]

SIZED_TWICE = "The study is sized both by budgets and by steps or tokens. Keep one."
# Settings that change what the validation loss measures.
CHANGE_THE_LOSS = ("objective", "tokenizer", "length", "model.vocabulary_size")


@dataclass(frozen=True)
class Design:
    name: str
    variants: tuple[Variant, ...]  # the controls first
    corpus: Sources | None  # None if it is swept
    tasks: Sources
    budgets: tuple[float, ...]  # empty when the arms' size is given in steps or tokens
    seeds: tuple[int, ...]
    finetune_seeds: tuple[int, ...]
    tune_at: TuneAt

    @cached_property
    def trained(self) -> list[Variant]:
        return [variant for variant in self.variants if variant.arm != CONTROL]

    @cached_property
    def setups(self) -> list[Setup]:
        return [setup for variant in self.trained for setup in variant.setups]

    @property
    def arms(self) -> dict[str, Request]:
        """By each variant's name, its settings; if it is tuned, those of its first trial."""
        return {variant.name: variant.setups[0].request for variant in self.trained}

    @property
    def convention(self) -> str:
        return self.setups[0].request.config.convention

    @cached_property
    def owners(self) -> dict[Hashable, str]:
        """The first arm to ask for a pre-training run names its folder, and the others share it."""
        return {setup.pretraining_key: variant.arm for variant in reversed(self.trained) for setup in variant.setups}

    def check_tasks(self, names: Sequence[str]) -> None:
        known = {*KINDS, *names}
        for key in keys_of(setup.finetune for setup in self.setups):
            if "." in key and key.rpartition(".")[0] not in known:
                raise unknown("task or kind of task", key.rpartition(".")[0], known)


def design(
    source: str | Path, overrides: Mapping[str, Any] | None, corpus: Sources | None, tasks: Sources | None
) -> Design:
    overrides = overrides or {}
    set_up(convert("deterministic", overrides.get("deterministic", False), bool))  # the study file may start JAX
    name, arms, settings = read_study(source, overrides)
    set_up(convert("deterministic", settings.get("deterministic", False), bool))
    require(CONTROL not in map(str.lower, arms), f"'{CONTROL}' names the arm without pre-training. Rename yours.")
    data = {key: value for key, value in {"corpus": corpus, "tasks": tasks}.items() if value is not None}
    sweep, tune = (points(key, settings, {*overrides, *data}) for key in ("sweep", "tune"))
    settings = {key: value for key, value in settings.items() if key.partition(".")[0] not in ("sweep", "tune")} | data
    given = keys_of([settings, *sweep, *tune])
    for key in given:
        if key.startswith("arms.") and not any(key.startswith(f"arms.{arm}.") for arm in arms):
            raise unknown("arm", key.split(".")[1], arms)
    of_arms = {*keys_of(arm.overrides for arm in arms.values()), *(bare(key) for key in given if bare(key) != key)}
    require(
        "corpus" not in of_arms, 'An arm has no corpus of its own. Compare corpora with {"corpus": [...]} in sweep.'
    )
    for key, plural in {"seed": "seeds", "budget": "budgets", "finetune.seed": "finetune_seeds"}.items():
        require(key not in {*given, *of_arms}, f"A study takes {plural}, a list for all its arms, in place of {key}.")

    own = {key: settings.pop(key, ()) for key in STUDY_KEYS}
    sized = "steps" in given or "tokens" in given
    require(not sized or not convert("budgets", own["budgets"], tuple[float, ...]), SIZED_TWICE)
    require(sized or not of_arms & {"steps", "tokens"}, SIZED_TWICE)
    budgets = () if sized else _distinct("budgets", own["budgets"], float)
    require(all(budget > 0 for budget in budgets), "Budgets must be above 0. Every study has its control already.")
    seeds, finetune_seeds = (_distinct(key, own[key], int) for key in ("seeds", "finetune_seeds"))
    require(all(0 <= seed < FINETUNE_SEEDS for seed in finetune_seeds), "finetune_seeds must lie between 0 and 999.")
    tune_at = convert("tune_at", own["tune_at"] or "each", TuneAt)

    settings |= {"model": own["model"], "corpus": own["corpus"]}
    found = tuple(variants(arms, settings, sweep, _tunable(tune, keys_of(sweep), bool(own["tasks"]))))
    if not own["tasks"]:  # a control then has no run by which to choose
        found = tuple(_untuned(variant) if variant.arm == CONTROL else variant for variant in found)
    corpus = None if "corpus" in keys_of(sweep) else own["corpus"]
    asked = Design(name, found, corpus, own["tasks"], budgets, seeds, finetune_seeds, tune_at)
    for seed in seeds:
        replace(asked.setups[0].request.config, seed=seed)  # checks it
    conventions = {setup.request.config.convention for setup in asked.setups}
    require(len(conventions) == 1, "The arms count FLOPs by different conventions. Set one for the whole study.")
    return asked


def _distinct(key: str, value: Any, kind: type) -> tuple:
    values = convert(key, value, tuple[kind, ...])  # type: ignore[valid-type]
    require(values, f"The study has no {key}. Give some, as in {key}={'1e13,4e13' if kind is float else '0,1,2'}.")
    require(len(set(values)) == len(values), f"{key} holds a value twice. Give each once.")
    return tuple(sorted(values))


def _untuned(variant: Variant) -> Variant:
    return replace(variant, setups=(replace(variant.setups[0], tuned={}),))


def _tunable(tune: list[Point], swept: Sequence[str], has_tasks: bool) -> list[Point]:
    for key in keys_of(tune):
        setting = bare(key)
        require(setting not in map(bare, swept), f"{setting} is both swept and tuned. Keep one.")
        require(setting not in ("corpus", "steps", "tokens"), f"tune cannot vary {key}. Sweep it.")
        require(
            has_tasks or not setting.startswith(CHANGE_THE_LOSS),
            f"Without tasks, tuning goes by validation loss, which {key} changes the meaning of. Give --tasks.",
        )
    if has_tasks:
        return tune
    return [{key: value for key, value in point.items() if not bare(key).startswith("finetune.")} for point in tune]
