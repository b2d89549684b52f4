"""Runs a study, a shard of it or single jobs in this process, from raw text to the report."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

from isoflop.errors import Busy, UserError, unknown
from isoflop.files import as_path, require_unused, undone_on_mistake, write_json
from isoflop.runs.folder import Record
from isoflop.settings import require
from isoflop.studies import jobs
from isoflop.studies.budgets import without_rate
from isoflop.studies.definition import Sources
from isoflop.studies.design import Design, design
from isoflop.studies.jobs import Slot, Stage, shard_jobs, stages
from isoflop.studies.manifest import FILE_NAME, SOURCE, Manifest, write_manifest
from isoflop.studies.report import Report, report, summary
from isoflop.studies.results import read_results
from isoflop.studies.tuning import read_search
from isoflop.studies.work import Inputs, Work
from isoflop.training import hosts
from isoflop.training.claims import on_first
from isoflop.training.devices import choose_devices

__all__ = ["Stage", "run", "run_jobs", "shard_jobs", "stages"]

logger = logging.getLogger(__name__)

DATA = "data"
SECONDS_BETWEEN_TRIES = 2


def run(
    study: str | Path,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    corpus: Sources | None = None,
    tasks: Sources | None = None,
    shard: tuple[int, int] | None = None,
    source: Record | None = None,
) -> Report:
    """Runs whatever of a study is not yet in `out`, and writes its report. Everything is checked before training.

    `shard=(I, N)` runs only the I-th of N parts, counted from 0.
    """
    asked, (index, count) = design(study, overrides, corpus, tasks), shard or (0, 1)
    runner, slots = _Runner(asked, as_path(out)), jobs.shard_cells(asked, (index, count))
    require(
        not hosts.anyone(on_first(lambda: f"{index}/{count}") != f"{index}/{count}")[0],
        "These processes train together, but were given different shards. To keep them apart, add distributed=false.",
    )
    on_first(lambda: runner.prepare(source))
    if not slots:
        logger.warning(f"Shard {index}/{count} has nothing to do. A ladder, or what one search tunes, is not split.")
    _finish(runner.train, jobs.trials(asked, slots))
    _finish(runner.train, slots)
    return runner.report(others_are_running=count > 1)


def run_jobs(
    asked: Design,
    out: str | Path,
    stage: str,
    indices: Iterable[int],
    inputs: Inputs | None = None,
    source: Record | None = None,
) -> None:
    """Does these jobs of one of the study's `stages` in this process. A finished job is skipped.

    Calls that are given the same `inputs` read the corpus, tokenizers and tasks once.
    """
    counts, indices = {each.name: each.jobs for each in stages(asked)}, list(indices)
    runner = _Runner(asked, as_path(out), inputs)
    if stage not in counts:
        raise unknown("stage", stage, counts)
    require(all(0 <= index < counts[stage] for index in indices), f"The jobs of {stage} are 0 to {counts[stage] - 1}.")
    if stage == "prepare":
        on_first(lambda: runner.prepare(source))
    elif stage == "report":
        runner.report()
    else:
        require((runner.out / FILE_NAME).exists(), f"The study in {out} is not prepared. Run it again.")
        listed = jobs.stage_jobs(asked, stage)
        step = runner.pretrain if stage.endswith("pretrain") else runner.finetune
        _finish(step, [slot for index in indices for slot in listed[index]])


def _finish(step: Callable[[Slot], None], slots: Sequence[Slot]) -> None:
    """Leaves for last what another process holds, and then waits until that one finishes it or dies."""

    def is_busy(slot: Slot) -> bool:
        try:
            step(slot)
        except Busy:
            return True
        return False

    if slots := list(filter(is_busy, slots)):
        logger.info(f"Waiting for another process, which holds {len(slots)} of the runs")
    while slots:
        time.sleep(SECONDS_BETWEEN_TRIES)
        slots = list(filter(is_busy, slots))


class _Runner:
    def __init__(self, asked: Design, out: Path, inputs: Inputs | None = None) -> None:
        self.asked, self.out, self.inputs = asked, out, inputs or Inputs(asked, out / DATA)

    def prepare(self, source: Record | None = None) -> None:
        """Makes the tokenizers and token stores, checks every run, and writes study.json and its `source`."""
        asked, inputs, slots = self.asked, self.inputs, jobs.cells(self.asked)
        if not (self.out / FILE_NAME).exists():
            try:
                require_unused(self.out, apart_from=DATA)
            except UserError:
                if not (self.out / FILE_NAME).exists():  # or another launch has just written it
                    raise
        with undone_on_mistake(inputs.folder):
            self._check()
            cells = tuple(Work(inputs, each).cell for slot in slots for each in jobs.candidates(slot))
            trials = tuple(Work(inputs, slot).cell for slot in jobs.trials(asked, slots))
        if not inputs.tasks:
            logger.warning("The study has no tasks, so it will give no verdict. They can be added later with --tasks.")
        manifest = Manifest(asked.name, asked.convention, inputs.task_entries, cells, trials, bool(asked.budgets))
        write_manifest(self.out, manifest)
        if source:
            write_json(self.out / SOURCE, source)

    def _check(self) -> None:
        """As much as can be comes before the slow tokenising."""
        asked, inputs = self.asked, self.inputs
        for setup in asked.setups:
            choose_devices(setup.request.config.model, setup.request.config.batch, setup.request.execution)
            inputs.corpus(setup)
        asked.check_tasks([task.name for task in inputs.tasks])
        for task, setup in product(inputs.tasks, asked.setups):
            rows = hosts.padded_rows(setup.finetune_config(task).batch)
            choose_devices(setup.request.config.model, rows, setup.request.execution)
        inputs.budgets.check()
        for variant in asked.trained:
            for setup in variant.setups:
                work = Work(inputs, Slot(variant, min(asked.budgets, default=None), asked.seeds[0], setup))
                step = (without_rate(work.pretraining.config), setup.request.execution, setup.request.start)
                inputs.once((*step, inputs.store(setup).hash), work.pretraining.check)
                for finetuning in work.finetunings.values():
                    inputs.once((setup.control_key, setup.request.execution, finetuning.task.name), finetuning.check)
                require(
                    len(variant.setups) == 1 or inputs.tasks or inputs.store(setup).tokens("validation"),
                    "Tuning needs tasks, or a corpus with a validation split, which takes more than one document.",
                )

    def train(self, slot: Slot) -> None:
        self.pretrain(slot)
        self.finetune(slot)

    def pretrain(self, slot: Slot) -> None:
        """The smaller budgets of its ladder go first. Each hands its trunk to the next that is still to be trained."""
        if slot.is_control or not (work := self._work(slot)).needs_pretraining(self.out):
            return
        rungs = [
            rung
            for rung in map(self._work, jobs.ladder(self.asked, work.slot))
            # Tuning may have chosen other settings at another budget.
            if rung.slot.setup.pretraining_key == work.slot.setup.pretraining_key and rung.needs_pretraining(self.out)
        ]
        for rung, longer in zip_longest(rungs, rungs[1:]):
            if (rung.slot.budget or 0) <= (slot.budget or 0):
                rung.pretrain(self.out, longer)

    def finetune(self, slot: Slot) -> None:
        work = self._work(slot)
        require(work.pretraining_result(self.out), f"{work.cell.label} is not pre-trained yet. Run the study again.")
        work.finetune(self.out)

    def report(self, others_are_running: bool = False) -> Report:
        hosts.wait_for_all()
        if not hosts.is_first():
            return summary(self.out)
        written = report(self.out)
        # The last shard may have ended meanwhile, and this partial report may have replaced its whole one.
        if others_are_running and not written.complete and read_results(self.out).complete:
            return report(self.out)
        return written

    def _work(self, slot: Slot) -> Work:
        """With the settings that tuning has chosen."""
        if slot.trial or len(slot.variant.setups) == 1:
            return Work(self.inputs, slot)
        key = ("winner", slot.variant, jobs.tuned_at(self.asked, slot))
        winner = self.inputs.once(key, lambda: on_first(lambda: self._winner(slot)))
        return Work(self.inputs, replace(slot, setup=slot.variant.setups[winner]))

    def _winner(self, slot: Slot) -> int:
        trials = [Work(self.inputs, trial).cell for trial in jobs.trials(self.asked, [slot])]
        winner = read_search(self.out, trials, self.inputs.task_entries).winner
        require(winner, f"The tuning of {slot.variant.name} has not finished. Run the study again.")
        assert winner
        return trials.index(winner.cell)
