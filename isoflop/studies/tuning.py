"""Which trial of a search wins. It follows from the trials' results alone, so every process chooses alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from isoflop.runs.folder import RunFolder

if TYPE_CHECKING:
    from isoflop.studies.manifest import Cell, TaskEntry


@dataclass(frozen=True)
class Trial:
    cell: "Cell"
    state: str  # pending, finished or diverged
    value: float | None = None  # the held-out score or, without tasks, the validation loss


@dataclass(frozen=True)
class Search:
    trials: tuple[Trial, ...]

    @cached_property
    def winner(self) -> Trial | None:
        """None until every trial has ended. A tie goes to the trial at the fewest edges, and then to the first."""
        if any(trial.state == "pending" for trial in self.trials):
            return None
        sign = -1 if self.trials[0].cell.finetunes else 1
        ranks = [(sign * trial.value if trial.value is not None else float("inf")) for trial in self.trials]
        best = [trial for trial, rank in zip(self.trials, ranks, strict=True) if rank == min(ranks)]
        return min(best, key=lambda trial: len(self._extremes(trial)))

    def edges(self, trial: Trial) -> dict[str, str]:
        """The settings that may be better beyond the grid. One whose other value did just as well is not among them."""
        tied = [other.cell.tuned for other in self.trials if other.value == trial.value]
        return {key: end for key, end in self._extremes(trial).items() if len({each[key] for each in tied}) == 1}

    def _extremes(self, trial: Trial) -> dict[str, str]:
        """The settings for which no lower, or no higher, value was tried. Nothing lies below 0."""
        found = {}
        for key, value in trial.cell.tuned.items() if trial.state == "finished" else ():
            values = (other.cell.tuned[key] for other in self.trials)
            tried = sorted({each for each in values if isinstance(each, int | float) and not isinstance(each, bool)})
            if len(tried) > 1 and value and value in (tried[0], tried[-1]):
                found[key] = "lowest" if value == tried[0] else "highest"
        return found


def read_search(study_folder: Path, trials: Sequence["Cell"], tasks: Sequence["TaskEntry"]) -> Search:
    metrics = {task.name: task.metric for task in tasks}
    return Search(tuple(_read_trial(study_folder, cell, metrics) for cell in trials))


def _read_trial(study_folder: Path, cell: "Cell", metrics: Mapping[str, str]) -> Trial:
    scored = [(run.folder, metrics[run.task]) for run in cell.finetunes] or [(cell.folder, "loss")]
    results = [RunFolder(study_folder / folder).result() for folder, _ in scored]
    if not all(results):
        pretraining = RunFolder(study_folder / cell.folder).result() or {}
        return Trial(cell, "diverged" if pretraining.get("state") == "diverged" else "pending")
    values = [result["metrics"].get(metric) for result, (_, metric) in zip(results, scored, strict=True) if result]
    if all(value is not None and isfinite(value) for value in values):
        return Trial(cell, "finished", fmean(values))
    return Trial(cell, "diverged")
