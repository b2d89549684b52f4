"""A progress bar on a terminal, and plain lines anywhere else."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import rich.progress
from rich.console import Console

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 20


def _describe(row: dict[str, Any], steps: int, tokens_per_step: float) -> str:
    left = timedelta(seconds=round((steps - row["step"]) * tokens_per_step / row["tokens_per_second"]))
    return f"loss {row['loss']:.3f}  {row['tokens_per_second']:,.0f} tokens/s  {left} left"


@contextmanager
def progress(label: str, first_step: int, steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields the function that shows a row of metrics."""
    console = Console(stderr=True)
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("{task.fields[state]}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task(label, total=steps, completed=first_step, state="compiling")
    last_line: float | None = None

    def show(row: dict[str, Any]) -> None:
        nonlocal last_line
        if last_line is None:  # the first row's time includes compiling, so it says nothing of the speed
            last_line = time.monotonic()
            bar.update(task, completed=row["step"], state=f"loss {row['loss']:.3f}")
            return
        state = _describe(row, steps, row["tokens"] / row["step"])
        bar.update(task, completed=row["step"], state=state)
        if bar.disable and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            logger.info(f"{label}: step {row['step']:,} of {steps:,}  {state}")

    with bar:
        yield show
