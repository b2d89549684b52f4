"""A study's work, cut into stages of independent jobs, or into shards. Nothing here reads data or traces a model."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from isoflop.settings import require
from isoflop.studies.design import Design
from isoflop.studies.manifest import CONTROL
from isoflop.studies.variants import Setup, Variant


@dataclass(frozen=True)
class Stage:
    """Jobs that are independent of each other, and need only the earlier stages."""

    name: str
    jobs: int
    distributed: bool = False  # whether several hosts can share one job
    paired: bool = False  # whether job I needs, of the stage before, only job I


@dataclass(frozen=True)
class Slot:
    """A cell or a tuning trial, before its data are known."""

    variant: Variant
    budget: float | None  # None for a control, and in a study that is sized in steps or tokens
    seed: int
    setup: Setup  # of a tuned cell, the first one until tuning has chosen
    trial: bool = False

    @property
    def is_control(self) -> bool:
        return self.variant.arm == CONTROL

    @property
    def pretraining_key(self) -> Hashable:
        return self.setup if self.is_control else self.setup.pretraining_key, self.budget, self.seed


def stages(asked: Design) -> list[Stage]:
    """In order of dependency."""
    found = [Stage("prepare", 1)]
    if count := len(trial_jobs(asked)):
        found.append(Stage("tune-pretrain", count, distributed=True))
        found += [Stage("tune-finetune", count, paired=True)] if asked.tasks else []
    count = len(cell_jobs(asked))
    return [
        *found,
        Stage("pretrain", count, distributed=True),
        Stage("finetune", count, paired=True),
        Stage("report", 1),
    ]


def cells(asked: Design) -> list[Slot]:
    """Cheap ones come first, so that an early report already compares whole budgets."""
    controls = [variant for variant in asked.variants if variant.arm == CONTROL]
    rungs = [(None, controls), *((budget, asked.trained) for budget in asked.budgets or (None,))]
    return [
        Slot(variant, budget, seed, variant.setups[0])
        for budget, variants in rungs
        for seed in asked.seeds
        for variant in variants
    ]


def trials(asked: Design, slots: Iterable[Slot]) -> list[Slot]:
    """The trials that choose these cells' settings, each once."""
    searches = dict.fromkeys((slot.variant, tuned_at(asked, slot)) for slot in slots if len(slot.variant.setups) > 1)
    return [
        Slot(variant, budget, asked.seeds[0], setup, trial=True)
        for variant, budget in searches
        for setup in variant.setups
    ]


def tuned_at(asked: Design, slot: Slot) -> float | None:
    return asked.budgets[0] if slot.budget and asked.tune_at == "smallest" else slot.budget


def candidates(slot: Slot) -> list[Slot]:
    return [replace(slot, setup=setup) for setup in slot.variant.setups]


def ladder(asked: Design, slot: Slot) -> list[Slot]:
    """The slot at each budget with which it shares a trunk, its own included, the smallest first."""
    if not slot.budget or not slot.setup.has_trunk or (slot.trial and asked.tune_at == "smallest"):
        return [slot]
    return [replace(slot, budget=budget) for budget in asked.budgets]


def cell_jobs(asked: Design) -> list[list[Slot]]:
    """Cells that differ only in their fine-tuning are one job. So is a ladder, so that no job waits for a trunk."""
    return _grouped(cells(asked), lambda slot: (slot.variant.pretraining_key, _rung(slot), slot.seed))


def trial_jobs(asked: Design) -> list[list[Slot]]:
    return _grouped(trials(asked, cells(asked)), lambda slot: ladder(asked, slot)[0].pretraining_key)


def pretrainings(asked: Design, slots: Sequence[Slot]) -> list[Slot]:
    """A slot for each pre-training run that these cells and their trials take. A winning trial is not run again."""
    runs = _grouped([*trials(asked, slots), *slots], lambda slot: slot.pretraining_key)
    return [first for first, *_ in runs if not first.is_control]


def shard_cells(asked: Design, shard: Sequence[int]) -> list[Slot]:
    """The cells of shard (I, N). They are dealt out, the dearest first, each to the shard that has least to do.

    A ladder stays together, as do cells that one search tunes. So no shard waits for another, or repeats its work.
    """
    own, count = shard
    require(0 <= own < count, f"There is no shard {own}/{count}. Shards count from 0, as in 0/2 and 1/2.")

    def together(slot: Slot) -> Hashable:
        tuned, rung = len(slot.variant.setups) > 1, _rung(slot)
        return slot.variant.pretraining_key, *((rung and tuned_at(asked, slot),) if tuned else (rung, slot.seed))

    everything = cells(asked)
    parts = [(sum(map(_cost, pretrainings(asked, part))), part) for part in _grouped(everything, together)]
    used = range(min(count, len(parts)))
    loads, sizes, homes = [0.0 for _ in used], [0 for _ in used], dict[Slot, int]()
    for cost, part in sorted(parts, key=lambda pair: -pair[0]):
        # A control costs only its fine-tuning, so it goes where the fewest cells are.
        home = min(used, key=lambda index: (loads[index] if cost else 0, sizes[index]))
        loads[home] += cost
        sizes[home] += len(part)
        homes |= dict.fromkeys(part, home)
    return [slot for slot in everything if homes[slot] == own]


def stage_jobs(asked: Design, stage: str) -> list[list[Slot]]:
    """What each job of a training stage works on."""
    return trial_jobs(asked) if stage.startswith("tune-") else cell_jobs(asked)


def shard_jobs(asked: Design, stage: str, shard: Sequence[int]) -> list[int]:
    """The jobs of a stage that shard (I, N) does. Every shard prepares and reports."""
    if stage in ("prepare", "report"):
        return [0]
    own = shard_cells(asked, shard)
    wanted = {*own, *trials(asked, own)}
    return [index for index, slots in enumerate(stage_jobs(asked, stage)) if wanted.intersection(slots)]


def _rung(slot: Slot) -> float | None:
    """A cell's budget, unless it may share a trunk with the other budgets."""
    return None if any(setup.has_trunk for setup in slot.variant.setups) else slot.budget


def _cost(slot: Slot) -> float:
    """Its FLOPs or, in a study without budgets, something roughly in proportion to them."""
    config = slot.setup.request.config
    tokens = config.tokens or (config.steps or 0) * config.batch * config.length
    return slot.budget or tokens * config.model.layers * config.model.width**2


def _grouped(slots: Iterable[Slot], key: Callable[[Slot], Hashable]) -> list[list[Slot]]:
    groups: dict[Hashable, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(key(slot), []).append(slot)
    return list(groups.values())
