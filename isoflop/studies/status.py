"""Where each run stands. People call this on login nodes, so it imports no numerical library."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from isoflop.errors import UserError
from isoflop.runs.folder import RunFolder
from isoflop.studies.manifest import CONTROL, FILE_NAME, Cell, format_flops, read_manifest

# In order of precedence: a cell takes the first state that any of its runs has.
STATE_STYLES = {"diverged": "red", "running": "cyan", "interrupted": "yellow", "pending": "dim", "finished": "green"}


@dataclass(frozen=True)
class RunStatus:
    """One run, or one pre-training run of a study together with its fine-tunes."""

    name: str
    state: str  # pending, running, interrupted, finished or diverged
    step: int
    steps: int
    loss: float | None
    seconds_left: float | None  # None when there is nothing to estimate it from
    finetunes_done: int = 0  # with those that diverged
    finetunes_planned: int = 0
    finetunes_diverged: int = 0


def run_state(run: RunFolder) -> str:
    if result := run.result():
        return str(result["state"])
    if run.is_running():
        return "running"
    return "pending" if run.config() is None else "interrupted"


def finite(value: Any) -> float | None:
    """A logged value, or None if it is null, infinite or not a number."""
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def status(folder: Path | str) -> list[RunStatus]:
    """The state of every cell of a study, or of the one run in `folder`."""
    folder = Path(folder)
    if (folder / FILE_NAME).is_file():
        cells = read_manifest(folder).cells
        task_seconds = _task_seconds(folder, cells)
        return [_cell_status(folder, cell, task_seconds) for cell in cells]
    if not folder.is_dir() or run_state(RunFolder(folder)) == "pending":
        raise UserError(f"{folder} holds neither a study nor a run. Give a folder that was an --out of isoflop.")
    return [_run_status(folder)]


def _run_status(folder: Path) -> RunStatus:
    run = RunFolder(folder)
    state, last = run_state(run), run.last_metrics() or {}
    step: int = (run.result() or last).get("steps") or last.get("step", 0)
    steps = int((run.config() or {}).get("steps", step))
    seconds_left = None
    if state in ("running", "interrupted") and step and "seconds" in last:
        seconds_left = last["seconds"] / step * (steps - step)
    return RunStatus(folder.resolve().name, state, step, steps, finite(last.get("loss")), seconds_left)


def _task_seconds(folder: Path, cells: Iterable[Cell]) -> dict[str, float]:
    """How long a fine-tune has taken on each task, anywhere in the study."""
    seconds = defaultdict(list)
    for finetune in (finetune for cell in cells for finetune in cell.finetunes):
        result = RunFolder(folder / finetune.folder).result()
        if result and result["state"] == "finished":
            seconds[finetune.task].append(result["seconds"])
    return {task: sum(values) / len(values) for task, values in seconds.items()}


def _cell_status(folder: Path, cell: Cell, task_seconds: Mapping[str, float]) -> RunStatus:
    if cell.arm == CONTROL:
        pretraining = RunStatus(CONTROL, "finished", 0, 0, None, None)
    else:
        pretraining = replace(_run_status(folder / cell.folder), name=f"{cell.arm} {format_flops(cell.budget)}")

    states, waits, diverged = [], [pretraining.seconds_left], 0
    for finetune in cell.finetunes:
        run = _run_status(folder / finetune.folder)
        diverged += run.state == "diverged"
        states.append("finished" if run.state == "diverged" else run.state)  # it does not end the cell
        if states[-1] != "finished":
            waits.append(task_seconds.get(finetune.task) if run.seconds_left is None else run.seconds_left)

    known = [wait for wait in waits if wait is not None]
    can_estimate = known and (pretraining.state == "finished" or pretraining.seconds_left is not None)
    return replace(
        pretraining,
        name=f"{pretraining.name} seed {cell.seed}",
        state=next(state for state in STATE_STYLES if state in (pretraining.state, *states)),
        steps=cell.steps,
        seconds_left=sum(known) if can_estimate else None,
        finetunes_done=states.count("finished"),
        finetunes_planned=len(states),
        finetunes_diverged=diverged,
    )


def status_table(statuses: Iterable[RunStatus]) -> Table:
    numbers = (Column(header, justify="right", overflow="fold") for header in ("Step", "Loss", "Fine-tunes", "Left"))
    table = Table(Column("Run", overflow="fold"), "State", *numbers, box=box.SIMPLE_HEAD, collapse_padding=True)
    for run in statuses:
        finetunes = f"{run.finetunes_done}/{run.finetunes_planned}" if run.finetunes_planned else ""
        table.add_row(
            Text(run.name),
            Text(run.state, style=STATE_STYLES[run.state]),
            f"{run.step}/{run.steps}" if run.steps else "",
            "" if run.loss is None else f"{run.loss:.3f}",
            finetunes + (f"\n[red]{run.finetunes_diverged} diverged[/]" if run.finetunes_diverged else ""),
            "" if run.seconds_left is None else str(timedelta(seconds=round(run.seconds_left))),
        )
    return table
