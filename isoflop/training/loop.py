"""The one training loop, for pre-training and fine-tuning."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from isoflop.models.stack import Parameters
from isoflop.objectives.base import Batch
from isoflop.runs.folder import RunFolder
from isoflop.runs.provenance import code_provenance
from isoflop.training.checkpoints import Checkpoints
from isoflop.training.devices import Execution, Trainer
from isoflop.training.optimizers import OptimizerConfig
from isoflop.training.progress import progress
from isoflop.training.step import Clock, Ratios, State

logger = logging.getLogger(__name__)

Metrics = dict[str, float | None]

# A run has diverged when its loss is not finite, or is this many times its first.
DIVERGENCE = 20


@dataclass(frozen=True)
class Job:
    """What to train, apart from how."""

    label: str
    trainer: Trainer
    optimizer: OptimizerConfig
    seed: int
    steps: int
    batch: Callable[[int], Batch]  # a pure function of the step
    spent: Callable[[int], dict[str, float]]  # the `flops` and `tokens` that so many steps take
    convention: str
    start: Callable[[Parameters], Parameters]  # from random parameters to the first ones
    score: Callable[[Parameters], Metrics]  # on held-out data
    scorings: int  # spread over the run, the last at its end
    inputs: Mapping[str, str]  # hashes of the data and the tokenizer
    keep_weights: bool = True
    baselines: Mapping[str, float] = field(default_factory=dict)  # each loss of a model that knows only frequencies


def averages(steps: Iterable[Ratios]) -> Metrics:
    """Each metric over several steps; None where nothing was counted."""
    fetched = jax.device_get(list(steps))
    sums = {name: np.sum([ratios[name] for ratios in fetched], axis=0, dtype=float) for name in fetched[0]}
    return {name: float(top / bottom) if bottom else None for name, (top, bottom) in sums.items()}


def train(job: Job, run: RunFolder, execution: Execution) -> dict[str, Any]:
    """Trains from the newest checkpoint on, and writes the result. The caller has claimed the folder."""
    run.write_provenance({**code_provenance(), **job.inputs, **job.trainer.describe()})
    with closing(Checkpoints(run.checkpoints)) as checkpoints:
        first, state = checkpoints.restore(job.trainer.initial_state(job.seed, job.batch(0), job.start))
        if first:
            logger.info(f"{job.label}: resuming at step {first:,} of {job.steps:,}")
        run.rewind_log(first)
        with progress(job.label, first, job.steps) as show:
            log = _Log(job, run, first, show)
            scores = _steps(job, state, log, checkpoints, execution)

    if scores is None:
        logger.warning(f"{job.label}: diverged by step {log.step:,}. Try a lower learning rate.")
    result = {
        "state": "diverged" if scores is None else "finished",
        "steps": log.step,
        **job.spent(log.step),
        "convention": job.convention,
        "seconds": log.seconds,
        "device_hours": log.seconds * len(job.trainer.devices) / 3600,
        "metrics": scores or {},
    }
    run.write_result(result)
    return result


def _steps(job: Job, state: State, log: "_Log", checkpoints: Checkpoints, execution: Execution) -> Metrics | None:
    """The last scores, or None if the run diverged."""
    scored = {math.ceil(job.steps * part / job.scorings) for part in range(1, job.scorings + 1)}
    scores, saved_at = None, time.monotonic()
    pending: list[Ratios] = []
    for step in range(log.step, job.steps):
        state, ratios = job.trainer.step(state, job.batch(step), Clock(job.seed, step, log.learning_rate(step)))
        # Metrics are read a step late, so the device already has its next step while the host waits.
        if pending and step % execution.log_every == 0:
            if not log.write(step, pending):
                return None
            pending = []
        pending.append(ratios)

        done = step + 1
        due = done % execution.log_every == 0 and time.monotonic() - saved_at >= 60 * execution.checkpoint_minutes
        if done in scored or due:
            scores = job.score(state.parameters) if done in scored else None
            if not log.write(done, pending, scores):
                return None
            pending = []
        if due and done < job.steps:
            checkpoints.save(done, state)
            saved_at = time.monotonic()

    # A loss is from before its update, so it does not show weights that blew up in the last one.
    if not _finite(jax.device_get(state.parameters)):
        return None
    if job.keep_weights:
        checkpoints.save_final(job.trainer.learner.objective.finished_parameters(state.parameters))
    return scores


def _finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


class _Log:
    """Turns steps' metrics into rows of metrics.jsonl."""

    def __init__(self, job: Job, run: RunFolder, step: int, show: Callable[[dict[str, Any]], None]) -> None:
        self._job, self._run, self._show, self._clock = job, run, show, time.monotonic()
        earlier = run.metrics()
        self.step = step  # the checkpoint's, since a crash may have cost the log its last rows
        self.seconds: float = earlier[-1]["seconds"] if earlier else 0.0
        self._first_loss = earlier[0]["loss"] if earlier else None

    def learning_rate(self, step: int) -> float:
        return self._job.optimizer.learning_rate * self._job.optimizer.schedule.factor(step, self._job.steps)

    def write(self, step: int, steps: list[Ratios], scores: Metrics | None = None) -> bool:
        """Logs the steps since the last row, and says whether the run is still healthy."""
        metrics = averages(steps) | {f"validation_{name}": value for name, value in (scores or {}).items()}
        spent, before = self._job.spent(step), self._job.spent(self.step)
        elapsed = time.monotonic() - self._clock
        self.step, self.seconds, self._clock = step, self.seconds + elapsed, self._clock + elapsed
        if not _finite(metrics):
            return False
        row = {
            "step": step,
            **spent,
            **metrics,
            "learning_rate": self.learning_rate(step - 1),
            "tokens_per_second": (spent["tokens"] - before["tokens"]) / elapsed,
            "seconds": self.seconds,
        }
        self._run.log(row)
        self._show(row)
        loss = metrics["loss"] or 0.0
        self._first_loss = self._first_loss or loss
        return loss <= DIVERGENCE * max(self._first_loss, 1)
