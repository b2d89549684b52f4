"""What a study's runs have produced so far, and the check that they may be compared."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from isoflop.errors import UserError
from isoflop.runs.folder import RunFolder
from isoflop.studies.bundle_files import as_study
from isoflop.studies.manifest import CONTROL, Cell, Finetune, Manifest, TaskEntry, Value, format_flops, read_manifest
from isoflop.studies.statistics import pooled_deviation
from isoflop.studies.status import finite, run_state

BUDGET_TOLERANCE = 0.01
CURVE_ROWS = 200  # of a longer log, a figure shows only so many, and those with a validation
UNFINISHED = ("pending", "running", "interrupted")


@dataclass(frozen=True)
class FinetuneResult:
    finetune: Finetune
    state: str  # a run's state; or "skipped" after diverged pre-training; or "unscored" if the main metric is undefined
    metrics: dict[str, float | None]  # always holds the main metric
    value: float | None  # the main metric
    device_hours: float
    task_hash: str | None


@dataclass(frozen=True)
class CellResult:
    cell: Cell
    state: str  # of pre-training; a control's is "finished"
    result: dict[str, Any]  # result.json, empty until it is written
    corpus_hash: str | None
    curve: list[dict[str, Any]]
    finetunes: tuple[FinetuneResult, ...]

    @property
    def flops(self) -> float:
        """What was spent if pre-training has finished, or else what is planned."""
        return self.result.get("flops", self.cell.flops) if self.state == "finished" else self.cell.flops

    @property
    def device_hours(self) -> float | None:
        """Of pre-training, or None until that has ended. A control has none."""
        return finite(self.result.get("device_hours"))

    def values(self, task: TaskEntry) -> dict[int, float]:
        """The task's main metric, by fine-tuning seed."""
        runs = (run for run in self.finetunes if run.finetune.task == task.name)
        return {run.finetune.seed: run.value for run in runs if run.value is not None}


@dataclass(frozen=True, eq=False)
class Group:
    """One arm at one budget and one point of the sweep, with a cell for each pre-training seed."""

    cells: tuple[CellResult, ...]
    _scores: dict[tuple[TaskEntry, ...], dict[int, float]] = field(default_factory=dict)

    @property
    def plan(self) -> Cell:
        """The first seed's, which has all but its seed and folders in common with the others'."""
        return self.cells[0].cell

    @property
    def arm(self) -> str:
        return self.plan.arm

    @cached_property
    def name(self) -> str:
        return self.plan.name

    @property
    def budget(self) -> float:
        return self.plan.budget

    @property
    def swept(self) -> dict[str, Value]:
        return self.plan.swept

    def scores(self, tasks: Sequence[TaskEntry]) -> dict[int, float]:
        """By pre-training seed, the mean over `tasks` of the mean over fine-tunes. A seed lacking a task has none."""
        if (key := tuple(tasks)) not in self._scores:
            complete = self._complete(tasks)
            self._scores[key] = {seed: fmean(fmean(task.values()) for task in by_task) for seed, by_task in complete}
        return self._scores[key]

    def losses(self) -> dict[int, float]:
        """By pre-training seed, the last validation loss."""
        losses = {cell.cell.seed: finite(cell.result.get("metrics", {}).get("loss")) for cell in self.cells}
        return {seed: loss for seed, loss in losses.items() if loss is not None}

    def finetune_deviation(self, tasks: Sequence[TaskEntry]) -> float | None:
        """How much the score moves with the fine-tuning seed, while the pre-trained model stays the same."""
        samples = []
        for _, by_task in self._complete(tasks):
            seeds = [seed for seed in by_task[0] if all(seed in task for task in by_task)]
            samples.append([fmean(task[seed] for task in by_task) for seed in seeds])
        return pooled_deviation(samples)

    def _complete(self, tasks: Sequence[TaskEntry]) -> list[tuple[int, list[dict[int, float]]]]:
        values = ((cell.cell.seed, [cell.values(task) for task in tasks]) for cell in self.cells)
        return [(seed, by_task) for seed, by_task in values if by_task and all(by_task)]


@dataclass(frozen=True)
class Results:
    manifest: Manifest
    groups: tuple[Group, ...]  # the controls first, then by budget, then in the study's order of arms

    @cached_property
    def cells(self) -> list[CellResult]:
        return [cell for group in self.groups for cell in group.cells]

    @cached_property
    def controls(self) -> dict[str, Group]:
        """By the qualifier that a cell names as its `control`."""
        return {group.plan.qualifier: group for group in self.groups if group.arm == CONTROL}

    @cached_property
    def pretrained(self) -> list[Group]:
        return [group for group in self.groups if group.arm != CONTROL]

    @cached_property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(group.arm for group in self.pretrained))

    @cached_property
    def swept(self) -> list[str]:
        return list(dict.fromkeys(key for group in self.pretrained for key in group.swept))

    @cached_property
    def tuned(self) -> list[str]:
        return list(dict.fromkeys(key for cell in self.manifest.all_cells()[::-1] for key in cell.tuned))

    @property
    def complete(self) -> bool:
        return not any(state in UNFINISHED for _, _, state in self.shortfalls())

    @cached_property
    def budgets(self) -> list[float]:
        return sorted({group.budget for group in self.pretrained})

    def shortfalls(self) -> list[tuple[Cell, str | None, str]]:
        """(cell, task, state) of every run that gave no result. The task is None for pre-training."""
        runs: list[tuple[Cell, str | None, str]] = []
        for cell in self.cells:
            runs.append((cell.cell, None, cell.state))
            runs += [(cell.cell, run.finetune.task, run.state) for run in cell.finetunes]
        return [(cell, task, state) for cell, task, state in runs if state != "finished"]


def read_results(study_folder: Path) -> Results:
    """Every planned run of a study or a bundle, finished or not. Raises UserError if they cannot fairly be compared."""
    cells = defaultdict(list)
    with as_study(study_folder) as folder:
        manifest = read_manifest(folder)
        for cell in sorted(manifest.cells, key=lambda cell: cell.budget):
            cells[cell.name, cell.budget].append(_read_cell(folder, manifest, cell))
    results = Results(manifest, tuple(Group(tuple(group)) for group in cells.values()))
    _require_same_inputs(results)
    _require_equal_compute(results)
    return results


def _read_cell(study_folder: Path, manifest: Manifest, cell: Cell) -> CellResult:
    run = RunFolder(study_folder / cell.folder)
    state = "finished" if cell.arm == CONTROL else run_state(run)
    main_metrics = {task.name: task.metric for task in manifest.tasks}
    finetunes = tuple(
        _read_finetune(study_folder, finetune, main_metrics[finetune.task], skipped=state == "diverged")
        for finetune in cell.finetunes
    )
    curve = thinned_curve(run)
    return CellResult(cell, state, run.result() or {}, (run.provenance() or {}).get("corpus"), curve, finetunes)


def thinned_curve(run: RunFolder, last: int = 1) -> list[dict[str, Any]]:
    """Thinned before it is parsed, which would take minutes for a thousand long runs."""
    lines, rows = [], []
    with suppress(FileNotFoundError):
        lines = (run.path / "metrics.jsonl").read_bytes().split(b"\n")[:-1]
    stride = len(lines) // CURVE_ROWS + 1
    for index, line in enumerate(lines):
        if index % stride == 0 or index >= len(lines) - last or b'"validation_' in line:
            with suppress(ValueError):  # what a kill left of a row
                rows.append(json.loads(line))
    return rows


def _read_finetune(study_folder: Path, finetune: Finetune, main_metric: str, skipped: bool) -> FinetuneResult:
    run = RunFolder(study_folder / finetune.folder)
    state = "skipped" if skipped else run_state(run)
    result = run.result() or {}
    metrics: dict[str, float | None] = {main_metric: None}
    if state == "finished":
        metrics |= {name: finite(value) for name, value in result.get("metrics", {}).items()}
        state = "unscored" if metrics[main_metric] is None else state
    task_hash = (run.provenance() or {}).get("task")
    return FinetuneResult(finetune, state, metrics, metrics[main_metric], result.get("device_hours", 0.0), task_hash)


def _require_same_inputs(results: Results) -> None:
    cells = [cell for group in results.pretrained for cell in group.cells]
    alike: dict[tuple, list[tuple[str, str | None]]] = defaultdict(list)
    for cell in cells:
        alike["planned", cell.cell.swept.get("corpus")].append((cell.cell.folder, cell.cell.corpus))
        alike["read", cell.cell.store].append((cell.cell.folder, cell.corpus_hash))
    for hashes in alike.values():
        _require_same("corpus", hashes)
    conventions = [(cell.cell.folder, cell.result.get("convention")) for cell in cells]
    _require_same("FLOP convention", [("the study", results.manifest.convention), *conventions])
    for task in results.manifest.tasks:
        runs = (run for cell in results.cells for run in cell.finetunes if run.finetune.task == task.name)
        _require_same(f"data for task '{task.name}'", ((run.finetune.folder, run.task_hash) for run in runs))


def _require_same(what: str, values: Iterable[tuple[str, str | None]]) -> None:
    holders = list({value: holder for holder, value in values if value}.values())
    if len(holders) > 1:
        raise UserError(
            f"Cannot compare {holders[0]} with {holders[1]}: they differ in their {what}. "
            "Run the study again, so that every arm has the same."
        )


def _require_equal_compute(results: Results) -> None:
    for budget in results.budgets:
        spent = [(cell.flops, cell.cell.name) for cell in results.cells if cell.cell.budget == budget]
        (least, poorest), (most, richest) = min(spent), max(spent)
        if least < most * (1 - BUDGET_TOLERANCE):
            raise UserError(
                f"Cannot compare '{poorest}' ({format_flops(least)} FLOPs) with '{richest}' ({format_flops(most)}) at "
                f"the budget {format_flops(budget)}: they are more than {BUDGET_TOLERANCE:.0%} apart. "
                "Raise the budget or lower the batch size, so that whole steps come closer to it."
            )
