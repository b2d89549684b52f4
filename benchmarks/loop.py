"""What the training loop adds to the bare step, and what resuming costs: python -m benchmarks.loop CORPUS

Times are CPU time, so run it on one core: taskset -c 0 python -m benchmarks.loop CORPUS
"""

import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from statistics import median
from unittest.mock import patch

import jax
import jax.numpy as jnp

import isoflop
from benchmarks.contender import Side, Variant
from benchmarks.isoflop_side import side
from benchmarks.works import Work
from isoflop.objectives.base import Batch
from isoflop.runs.folder import RunFolder
from isoflop.training.checkpoints import Checkpoints
from isoflop.training.devices import Execution
from isoflop.training.loop import Job, train
from isoflop.training.step import Clock

WARM_UP, STEPS = 5, 40


def captured_job(model: str, objective: str, corpus: str | Path, out: Path, overrides: dict[str, int]) -> Job:
    """What `isoflop pretrain` hands to the loop."""
    with patch("isoflop.training.pretraining.train", return_value={"state": "measured"}) as captured:
        isoflop.pretrain(model, objective, corpus, out, overrides)
    return captured.call_args.args[0]


def loop(work: Work, variant: Variant, folder: Path) -> Side:
    """The row of `side_by_side`: a run with its data, log and last checkpoint, or its steps alone on one batch."""
    sizes = {"batch": work.batch, "length": work.length, "steps": work.steps, "model.layers": work.layers}
    settings = {name: size for name, size in sizes.items() if size}
    job = captured_job(work.model, work.objective, folder / "store", Path(tempfile.mkdtemp(dir=folder)), settings)
    job, batch = replace(job, score=lambda _: {}, scorings=1), job.batch(0)
    lengths = chain([1], repeat(work.steps))  # so that the first result is the first step

    def whole() -> float:
        run = RunFolder(Path(tempfile.mkdtemp(dir=folder)))
        return train(replace(job, steps=next(lengths)), run, Execution())["steps"]

    def bare() -> float:
        state, ratios = job.trainer.initial_state(0), {}
        for step in range(next(lengths)):
            earlier = ratios
            state, ratios = job.trainer.step(state, batch, Clock(0, step, job.learning_rate(step)))
            jax.block_until_ready(earlier)  # CPU devices with a long queue of steps can wait for each other for ever
        return jax.block_until_ready((state, ratios))[1]["loss"][0]

    return side(
        bare if variant.bare else whole, job.trainer.abstract_state(batch).parameters, job.trainer.kernels.dtype
    )


def timed(job: Job, last: int, times: dict[int, float]) -> Job:
    """Notes when each step's batch is asked for, and ends the run at `last`."""

    def batch(step: int) -> Batch:
        times[step] = time.process_time()
        if step == last:
            raise TimeoutError
        return job.batch(step)

    return replace(job, batch=batch)


def seconds_per_step(job: Job, run: RunFolder) -> tuple[float, float]:
    """Of the bare step, and of the loop around a step that does nothing. Their difference would drown in noise."""
    state, batch, times = job.trainer.initial_state(0), job.batch(0), {}
    for step in range(WARM_UP + STEPS + 1):
        times[step] = time.process_time()
        state, ratios = jax.block_until_ready(job.trainer.step(state, job.batch(step), Clock(0, step, 1e-6)))
    bare, last = (times[WARM_UP + STEPS] - times[WARM_UP]) / STEPS, WARM_UP + 25 * STEPS
    unread = [jax.tree.map(jnp.copy, ratios) for _ in range(last)]
    with suppress(TimeoutError), patch.object(job.trainer, "step", lambda *_: (state, unread.pop())):
        train(timed(replace(job, batch=lambda _: batch), last, times), run, Execution())
    return bare, (times[last] - times[WARM_UP]) / (last - WARM_UP)


def seconds_to_resume(job: Job, run: RunFolder, step: int) -> float:
    """Until the first step has been started."""
    if not run.path.exists():
        with closing(Checkpoints(run)) as checkpoints:
            checkpoints.save(step, job.trainer.initial_state(0), {})
        for row in range(20, step + 1, 20):
            run.log.append({"step": row, **job.spent(row), "loss": 5.0, "seconds": 0.1 * row})
    times, start = {}, time.process_time()
    with suppress(TimeoutError):
        train(timed(job, step + 1, times), run, Execution())
    return times[step + 1] - start


def main(corpus: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = captured_job("modern-micro", "mlm", corpus, Path(folder, "job"), {"steps": 2_000_000})
        bare, more = seconds_per_step(job, RunFolder(Path(folder)))
        print(f"the step takes {1000 * bare:.1f} ms, and the loop {1000 * more:.2f} ms more ({more / bare:.1%})")
        for step in (10, 1_000_000):
            seconds = median(seconds_to_resume(job, RunFolder(Path(folder, str(step))), step) for _ in range(3))
            print(f"resuming at step {step:,}: {seconds:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
