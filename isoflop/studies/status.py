"""Where each run stands. People call this on login nodes, so it imports no numerical library."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from isoflop.errors import UserError
from isoflop.files import absolute, as_path, is_remote
from isoflop.runs.folder import Record, RunFolder
from isoflop.studies.bundle_files import as_study, is_bundle
from isoflop.studies.manifest import CONTROL, FILE_NAME, Cell, format_flops, read_manifest

# In order of precedence: a cell takes the first state that any of its runs has.
STATE_STYLES = {"diverged": "red", "running": "cyan", "interrupted": "yellow", "pending": "dim", "finished": "green"}
RECENT_ROWS = 10
NAMES_SHOWN = 3  # of the runs with one warning
# Every run starts at the word-frequency level, so none is flagged before this step or its own half.
SETTLING_STEPS = 10_000
STUCK_RECALL, UNLEARNT_SHARE = 0.001, 0.95
# The makers' figures for dense bf16 products, by JAX's name for the device.
PEAK_TERAFLOPS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA L4": 121,
    "NVIDIA L40S": 362,
    "TPU v3": 123 / 2,  # each of a chip's two cores is a device
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
}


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
    warnings: tuple[str, ...] = ()
    seconds: float = field(default=0.0, compare=False)  # spent so far
    flops_per_second: float | None = field(default=None, compare=False)
    utilisation: float | None = field(default=None, compare=False)  # of the devices' peak, where that is known
    folder: str = field(default="", compare=False)  # of a study's pre-training run, relative to the study's


def run_state(run: RunFolder) -> str:
    if result := run.result():
        return str(result["state"])
    if run.is_running():
        return "running"
    is_waiting = (run.provenance() or {}).get("waiting")  # it has only been handed a smaller budget's trunk
    return "pending" if run.config() is None or is_waiting else "interrupted"


def finite(value: Any) -> float | None:
    """A logged value, or None if it is null, infinite or not a number."""
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def status(folder: Path | str) -> list[RunStatus]:
    """The state of every cell of a study or a bundle, or of the one run in `folder`."""
    folder = as_path(folder)
    if is_bundle(folder):
        with as_study(folder) as study:
            return status(study)
    if not (folder / FILE_NAME).is_file():
        if not folder.is_dir() or run_state(RunFolder(folder)) == "pending":
            raise UserError(f"{folder} holds neither a study nor a run. Give a folder that was an --out of isoflop.")
        return [replace(_run_status(folder), name=absolute(folder).name)]
    cells = read_manifest(folder).all_cells()
    places = {cell.folder for cell in cells} | {finetune.folder for cell in cells for finetune in cell.finetunes}
    with ThreadPoolExecutor(32 if is_remote(folder) else 1) as pool:
        runs = dict(zip(places, pool.map(lambda place: _run_status(folder / place), places), strict=True))
    task_seconds = _task_seconds(runs, cells)
    return [_cell_status(runs, cell, task_seconds) for cell in cells]


def _run_status(folder: Path) -> RunStatus:
    run = RunFolder(folder)
    result = run.result()
    state = result["state"] if result else run_state(run)
    if state == "pending":
        return RunStatus(folder.name, state, 0, 0, None, None)
    rows, provenance = run.log.last(RECENT_ROWS), run.provenance() or {}
    last = rows[-1] if rows else {}
    step: int = (result or {}).get("steps") or last.get("step", 0)
    steps = int((run.config() or {}).get("steps", step))
    pace, speed, peak = _rate(rows, "step"), _rate(rows, "flops"), _peak(provenance)
    return RunStatus(
        folder.name,
        state,
        step,
        steps,
        finite(last.get("loss")),
        seconds_left=(steps - step) / pace if pace and not result else None,
        seconds=(result or last).get("seconds", 0.0),
        flops_per_second=speed,
        utilisation=speed / peak if speed and peak else None,
        warnings=_warnings(rows, provenance.get("baselines", {})) if step >= min(steps / 2, SETTLING_STEPS) else (),
    )


def _rate(rows: list[Record], name: str) -> float | None:
    """Per second of late. A median, so that rows which include compiling or validating do not count."""
    points = [(row[name], row["seconds"]) for row in rows if name in row and "seconds" in row]
    spans = pairwise(points if len(points) > 1 else [(0, 0), *points])
    rates = [(after - before) / (end - start) for (before, start), (after, end) in spans if end > start]
    return median(rates) if rates else None


def _peak(provenance: Record) -> float | None:
    peaks = [PEAK_TERAFLOPS.get(kind, 0) for kind in provenance.get("devices", ())]
    return 1e12 * sum(peaks) if all(peaks) and provenance.get("precision") == "bfloat16" else None


def _warnings(rows: list[Record], baselines: Mapping[str, float]) -> tuple[str, ...]:
    def recent(name: str) -> list[float]:
        return [value for row in rows[-3:] if (value := finite(row.get(name))) is not None]

    warnings = []
    if max(recent("discriminator_recall"), default=1) < STUCK_RECALL:
        warnings.append("the discriminator is stuck: it calls every token original")
    for name, level in baselines.items():
        if min(recent(name), default=0) > UNLEARNT_SHARE * level > 0:
            warnings.append(f"{name} is still at the word-frequency level of {level:.2f}")
    return tuple(warnings)


def _task_seconds(runs: Mapping[str, RunStatus], cells: Iterable[Cell]) -> dict[str, float]:
    """How long a fine-tune has taken on each task, anywhere in the study."""
    seconds = defaultdict(list)
    for finetune in (finetune for cell in cells for finetune in cell.finetunes):
        if runs[finetune.folder].state == "finished":
            seconds[finetune.task].append(runs[finetune.folder].seconds)
    return {task: sum(values) / len(values) for task, values in seconds.items()}


def _cell_status(runs: Mapping[str, RunStatus], cell: Cell, task_seconds: Mapping[str, float]) -> RunStatus:
    pretraining = RunStatus(CONTROL, "finished", 0, 0, None, None) if cell.arm == CONTROL else runs[cell.folder]
    states, waits, diverged = [], [pretraining.seconds_left], 0
    for finetune in cell.finetunes:
        run = runs[finetune.folder]
        diverged += run.state == "diverged"
        states.append("finished" if run.state == "diverged" else run.state)  # it does not end the cell
        if states[-1] != "finished":
            waits.append(task_seconds.get(finetune.task) if run.seconds_left is None else run.seconds_left)

    known = [wait for wait in waits if wait is not None]
    can_estimate = known and (pretraining.state == "finished" or pretraining.seconds_left is not None)
    return replace(
        pretraining,
        name=cell.label,
        folder="" if cell.arm == CONTROL else cell.folder,
        state=next(state for state in STATE_STYLES if state in (pretraining.state, *states)),
        steps=cell.steps,
        seconds_left=sum(known) if can_estimate else None,
        finetunes_done=states.count("finished"),
        finetunes_planned=len(states),
        finetunes_diverged=diverged,
    )


def status_table(statuses: Iterable[RunStatus]) -> Table:
    headers = ("Step", "Loss", "FLOP/s", "Fine-tunes", "Left")
    numbers = (Column(header, justify="right", overflow="fold") for header in headers)
    table = Table(Column("Run", overflow="fold"), "State", *numbers, box=box.SIMPLE_HEAD, collapse_padding=True)
    warned = defaultdict(list)
    for run in statuses:
        finetunes = f"{run.finetunes_done}/{run.finetunes_planned}" if run.finetunes_planned else ""
        speed = format_flops(run.flops_per_second) if run.flops_per_second else ""
        for warning in run.warnings:
            warned[warning].append(run.name)
        table.add_row(
            Text(run.name) + Text(" !" if run.warnings else "", style="bold yellow"),
            Text(run.state, style=STATE_STYLES[run.state]),
            Text(f"{run.step}/{run.steps}" if run.steps else ""),
            Text("" if run.loss is None else f"{run.loss:.3f}"),
            Text(speed + (f" ({run.utilisation:.0%})" if run.utilisation else "")),
            finetunes + (f"\n[red]{run.finetunes_diverged} diverged[/]" if run.finetunes_diverged else ""),
            Text("" if run.seconds_left is None else str(timedelta(seconds=round(run.seconds_left)))),
        )
    subjects = (", ".join(names) if len(names) <= NAMES_SHOWN else f"{len(names)} runs" for names in warned.values())
    lines = [f"! {subject}: {warning}" for subject, warning in zip(subjects, warned, strict=True)]
    table.caption, table.caption_justify = Text("\n".join(lines), style="yellow"), "left"
    return table
