"""Runs a study on this machine, from raw text to the report."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from isoflop.files import digest, require_unused, undone_on_mistake
from isoflop.studies.definition import Sources
from isoflop.studies.design import Design, design, paths
from isoflop.studies.manifest import (
    CONTROL,
    FILE_NAME,
    Cell,
    Finetune,
    Manifest,
    TaskEntry,
    format_flops,
    write_manifest,
)
from isoflop.studies.report import Report, report
from isoflop.tasks.finetuning import Finetuning
from isoflop.tasks.sources import load_tasks
from isoflop.tasks.task import Task
from isoflop.training.corpus import Corpus
from isoflop.training.devices import choose_devices
from isoflop.training.loading import fingerprint, load
from isoflop.training.pretraining import Pretraining

logger = logging.getLogger(__name__)

DATA = "data"


@dataclass(frozen=True)
class Work:
    """One cell's runs. The control has an arm's model and tokenizer, and skips its pre-training."""

    cell: Cell
    pretraining: Pretraining
    finetunings: list[Finetuning]

    def run(self, out: Path, finetune: bool = True) -> None:
        cell, start = self.cell, self.pretraining.start
        if cell.arm == CONTROL:
            label, weights = f"{CONTROL} seed {cell.seed}", lambda: start.parameters if start else {}
        else:
            label = f"{cell.arm} {format_flops(cell.budget)} seed {cell.seed}"
            weights = cache(lambda: load(out / cell.folder).parameters)
            if self.pretraining.run(out / cell.folder, label)["state"] == "diverged":
                return
        if not finetune:
            return
        for entry, finetuning in zip(cell.finetunes, self.finetunings, strict=True):
            finetuning.run(out / entry.folder, f"{label}, {entry.task} {entry.seed}", weights, keep_weights=False)


@dataclass(frozen=True)
class Stage:
    """Jobs that are independent of each other, and need only the earlier stages."""

    name: str
    jobs: int
    distributed: bool = False  # whether several hosts can share one job
    paired: bool = False  # whether job I needs, of the stage before, only job I


def stages(asked: Design) -> list[Stage]:
    """In order of dependency. Reads no data and traces nothing."""
    cells = len(asked.seeds) * (1 + len(asked.arms) * max(1, len(asked.budgets)))
    pretrain, finetune = Stage("pretrain", cells, distributed=True), Stage("finetune", cells, paired=True)
    return [Stage("prepare", 1), pretrain, finetune, Stage("report", 1)]


def run_jobs(asked: Design, out: str | Path, stage: str, indices: Iterable[int]) -> None:
    """Does these jobs of a stage in this process. A finished job is skipped."""
    out = Path(out)
    if stage == "report":
        report(out)
        return
    works = _prepare(asked, out)
    for index in indices if stage != "prepare" else ():
        works[index].run(out, finetune=stage == "finetune")


def run(
    study: str | Path,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    corpus: Sources | None = None,
    tasks: Sources | None = None,
    shard: tuple[int, int] | None = None,
) -> Report:
    """Runs whatever of a study is not yet in `out`, and writes its report. Everything is checked before training."""
    out, (index, count) = Path(out), shard or (0, 1)
    for work in _prepare(design(study, overrides, corpus, tasks), out)[index::count]:
        work.run(out)
    return report(out)


def _prepare(asked: Design, out: Path) -> list[Work]:
    if not (out / FILE_NAME).exists():
        require_unused(out, apart_from=DATA)
    for request in asked.arms.values():
        choose_devices(request.config.model, request.config.batch, request.execution)
    with undone_on_mistake(out / DATA):
        texts = Corpus(paths(asked.corpus, out / DATA), out / DATA)
        loaded = load_tasks(paths(asked.tasks, out / DATA))
        asked.check_tasks([task.name for task in loaded])
        for task, request in product(loaded, asked.arms.values()):  # as much as can be, before the slow tokenising
            choose_devices(request.config.model, asked.finetune_config(task).batch, request.execution)
        works = _works(asked, texts, loaded)
    if not loaded:
        logger.warning("The study has no tasks, so it will give no verdict. They can be added later with --tasks.")
    entries = tuple(TaskEntry(task.name, task.metrics[0], task.hash) for task in loaded)
    convention = works[0].pretraining.config.convention
    write_manifest(out, Manifest(asked.name, convention, entries, tuple(work.cell for work in works)))
    return works


def _works(asked: Design, corpus: Corpus, tasks: Sequence[Task]) -> list[Work]:
    """Cheap cells come first, so that an early report already compares whole budgets."""
    tokenizers = {name: request.choose_tokenizer(corpus) for name, request in asked.arms.items()}
    ladder = asked.ladder({name: request.fitted(tokenizers[name]) for name, request in asked.arms.items()})
    stores = {name: corpus.store(tokenizer) for name, tokenizer in tokenizers.items()}
    works, controls = [], {}
    for budget, arms in ladder.items():
        for seed in asked.seeds:
            for name, config in arms.items():
                request = asked.arms[name]
                pretraining = Pretraining(replace(config, seed=seed), stores[name], request.execution, request.start)
                pretraining.check()
                if seed not in controls:
                    controls[seed] = _work(asked, CONTROL, 0.0, pretraining, tasks)
                works.append(_work(asked, name, budget, pretraining, tasks))
    return [*controls.values(), *works]


def _work(asked: Design, arm: str, budget: float, pretraining: Pretraining, tasks: Sequence[Task]) -> Work:
    config, store = pretraining.config, pretraining.store
    if arm == CONTROL:
        start = fingerprint(pretraining.start) if pretraining.start else "random"
        cell = Cell(arm, 0.0, 0.0, config.seed, 0, "", f"runs/{CONTROL}-seed{config.seed}", ())
    else:
        start = digest(pretraining.record)
        folder = f"runs/{_safe(arm)}-{format_flops(budget)}-seed{config.seed}-{start[:10]}"
        text = store.manifest["inputs"]["corpus"]  # arms may cut the same text into different tokens
        cell = Cell(arm, budget, config.flops, config.seed, config.step_count(), text, folder, ())
    entries, finetunings = [], []
    for task in tasks:
        for seed in asked.finetune_seeds:
            settings = asked.finetune_config(task, config.seed, seed)
            finetuning = Finetuning(settings, task, config.model, pretraining.tokenizer, start, pretraining.execution)
            finetuning.check()
            name = f"{task.name}-seed{seed}-{digest(finetuning.record)[:10]}"
            entries.append(Finetune(task.name, seed, f"{cell.folder}/finetunes/{name}"))
            finetunings.append(finetuning)
    return Work(replace(cell, finetunes=tuple(entries)), pretraining, finetunings)


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:40]
