"""A study's arms, each at every point of its sweep and with every setting that tuning tries, and their controls."""

import dataclasses
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from isoflop.objectives.catalog import OBJECTIVES
from isoflop.settings import flatten, keys, override, require, section, to_record
from isoflop.studies.definition import STUDY_KEYS, Arm, Sources, layered
from isoflop.studies.grids import Point, bare, keys_of, plain, require_few
from isoflop.studies.manifest import CONTROL, Value, describe, qualified
from isoflop.tasks.finetuning import FinetuneConfig
from isoflop.tasks.task import Task
from isoflop.training.devices import Execution
from isoflop.training.recipes import sources
from isoflop.training.requests import Request, open_model, request

logger = logging.getLogger(__name__)

FINETUNE_SEEDS = 1000  # a fine-tuning run's seed is this times the pre-training seed, plus its own
EXECUTION_KEYS = keys(Execution())


@dataclass(frozen=True, eq=False)
class Setup:
    """All the settings of a cell but its budget and seeds."""

    request: Request
    corpus: Sources
    finetune: dict[str, Any]
    swept: dict[str, Value]
    tuned: dict[str, Value]

    def finetune_config(self, task: Task, seed: int = 0, finetune_seed: int = 0) -> FinetuneConfig:
        """`finetune.KEY` holds for every task; `finetune.KIND.KEY` and then `finetune.TASK.KEY` go before it."""
        general = {key: value for key, value in self.finetune.items() if "." not in key}
        settings = layered(general, section(self.finetune, task.kind), section(self.finetune, task.name))
        return override(FinetuneConfig(), settings | {"seed": FINETUNE_SEEDS * seed + finetune_seed})

    @cached_property
    def execution(self) -> dict[str, Value]:
        """Execution settings are no part of a run's identity, unless the study varies them."""
        return {bare(key): value for key, value in (self.swept | self.tuned).items() if bare(key) in EXECUTION_KEYS}

    @property
    def has_trunk(self) -> bool:
        """Whether its runs at different budgets begin alike."""
        return self.request.config.optimizer.schedule.kind == "wsd"

    # Each of these keys is equal for setups that have the thing in common.

    @property
    def corpus_key(self) -> Hashable:
        return self.swept.get("corpus")

    @cached_property
    def tokenizer_key(self) -> Hashable:
        asked = self.request
        given = (asked.start, *sources(asked.config.objective).values(), asked.tokenizer.source)
        return given if any(given) else (self.corpus_key, asked.tokenizer, asked.config.model.vocabulary_size)

    @property
    def pretraining_key(self) -> Hashable:
        return self.request, self.corpus_key

    @property
    def control_key(self) -> Hashable:
        finetune = frozenset((key, plain(value)) for key, value in self.finetune.items())
        start = self.request.start or self.tokenizer_key
        return self.request.config.model, start, finetune, frozenset(self.execution.items())


@dataclass(frozen=True, eq=False)
class Variant:
    """An arm at one point of the sweep, or a control."""

    arm: str
    qualifier: str  # tells it from the arm's other variants
    swept: dict[str, Value]
    setups: tuple[Setup, ...]  # more than one if it is tuned
    control: str = ""  # its control's qualifier

    @property
    def name(self) -> str:
        return qualified(self.arm, self.qualifier)

    @cached_property
    def pretraining_key(self) -> Hashable:
        return self.name if self.arm == CONTROL else frozenset(setup.pretraining_key for setup in self.setups)


def variants(
    arms: Mapping[str, Arm], settings: Mapping[str, Any], sweep: Sequence[Point], tune: Sequence[Point]
) -> list[Variant]:
    """The controls, and then each arm's variants. `settings` hold for every arm, and include the model and corpus."""
    require_few(len(sweep) * len(tune))
    found: dict[str, Variant] = {}
    opener, reached = cache(open_model), set()
    for label, arm in arms.items():
        own = dict(arm.overrides) | section(settings, f"arms.{label}")
        foreign = set().union(*map(_objective_keys, arms.values())) - _objective_keys(arm)
        shared = {key: value for key, value in settings.items() if key not in foreign and not key.startswith("arms.")}
        varied, prefix = keys_of([*sweep, *tune]), f"arms.{label}."
        closed = {*foreign, *own, *(key.removeprefix(prefix) for key in varied if key.startswith(prefix))}
        open_keys = [key for key in varied if key.startswith(prefix) or not (key.startswith("arms.") or key in closed)]
        reached.update(open_keys)
        for key in own.keys() & {*varied} - {*map(bare, open_keys)}:
            logger.warning(f"The arm {label} sets {key} itself, so that setting is neither swept nor tuned for it.")
        for point in sweep:
            candidates = [point | candidate for candidate in tune]
            setups = [_setup(arm, shared, own, chosen, open_keys, keys_of(sweep), opener) for chosen in candidates]
            swept = setups[0].swept
            variant = Variant(label, describe(swept), swept, _distinct(setups))
            earlier = found.setdefault(variant.name, variant)
            require(earlier.swept == swept, f"Two points of the sweep are both called {variant.name}. Drop one.")
    for key in set(keys_of([*sweep, *tune])) - reached:
        require(False, f"{key} is varied, but every arm that has it sets it itself. Remove it from the arms.")
    return _with_controls(list(found.values()))


def _setup(
    arm: Arm,
    shared: Mapping[str, Any],
    own: Mapping[str, Any],
    point: Point,
    open_keys: Sequence[str],
    swept_keys: Sequence[str],
    opener: Callable,
) -> Setup:
    chosen = layered(shared, own, {bare(key): point[key] for key in open_keys if key in point})
    finetune = section(chosen, "finetune")
    for key, value in finetune.items():
        override(FinetuneConfig(), {key.rpartition(".")[2]: value})
    others = {key: value for key, value in chosen.items() if key.partition(".")[0] != "finetune"}
    model, corpus = others.pop("model"), others.pop("corpus")
    asked = request(model, arm.objective, others, STUDY_KEYS, opener)
    # A point of a list may leave a key out, and then has the value that it would have without the sweep.
    defaults = to_record(asked.config) | to_record(asked.execution) | {"tokenizer": to_record(asked.tokenizer)}
    known = flatten(defaults | {"finetune": to_record(FinetuneConfig())}) | chosen
    values = {key: plain(known.get(bare(key))) for key in open_keys}
    swept = {key: value for key, value in values.items() if key in swept_keys}
    return Setup(asked, corpus, finetune, swept, {key: value for key, value in values.items() if key not in swept})


def _objective_keys(arm: Arm) -> set[str]:
    objective = OBJECTIVES.get(arm.objective) if isinstance(arm.objective, str) else arm.objective
    fields = dataclasses.fields(objective) if dataclasses.is_dataclass(objective) else ()
    return {f"objective.{field.name}" for field in fields}


def _with_controls(trained: Sequence[Variant]) -> list[Variant]:
    """Variants share a control if they would be the same without their pre-training."""
    served: dict[Hashable, list[Variant]] = {}
    for variant in trained:
        served.setdefault(frozenset(setup.control_key for setup in variant.setups), []).append(variant)
    by_arm = len({frozenset(variant.arm for variant in group) for group in served.values()}) > 1
    controls, qualifiers = list[Variant](), dict[Variant, str]()
    for group in served.values():
        first = group[0]
        swept = _in_control(first.swept)
        swept = {key: value for key, value in swept.items() if all(other.swept.get(key) == value for other in group)}
        qualifier = ", ".join(filter(None, [first.arm * by_arm, describe(swept)])) if len(served) > 1 else ""
        if any(control.qualifier == qualifier for control in controls):  # told apart by a teacher's vocabulary
            qualifier = ", ".join(filter(None, [first.arm, first.qualifier]))
        setups = [replace(setup, tuned=_in_control(setup.tuned)) for setup in first.setups]
        controls.append(Variant(CONTROL, qualifier, swept, _distinct(setups), qualifier))
        qualifiers |= dict.fromkeys(group, qualifier)
    return [*controls, *(replace(variant, control=qualifiers[variant]) for variant in trained)]


def _in_control(values: Mapping[str, Value]) -> dict[str, Value]:
    """Those that can matter without pre-training."""
    sections = ("model", "tokenizer", "corpus", "finetune", *EXECUTION_KEYS)
    return {key: value for key, value in values.items() if bare(key).partition(".")[0] in sections}


def _distinct(setups: Sequence[Setup]) -> tuple[Setup, ...]:
    return tuple({str(setup.tuned): setup for setup in setups}.values())
