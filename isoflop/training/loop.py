"""The one training loop, for pre-training and fine-tuning."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from isoflop.errors import Busy, explaining_a_full_disk
from isoflop.files import new_folder, remove, write_bytes
from isoflop.models.stack import Parameters
from isoflop.objectives.base import Batch
from isoflop.runs import dashboards, signals
from isoflop.runs.folder import Record, RunFolder
from isoflop.runs.provenance import code_provenance, device_hours, legs
from isoflop.training import hosts
from isoflop.training.checkpoints import Checkpoints
from isoflop.training.claims import claimed, on_first
from isoflop.training.devices import Execution
from isoflop.training.optimizers import OptimizerConfig
from isoflop.training.progress import progress
from isoflop.training.step import Clock, Ratios, State
from isoflop.training.trainer import Given, Trainer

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
    score: Callable[[Parameters], Metrics]  # on held-out data
    scorings: int  # spread over the run, the last at its end
    inputs: Mapping[str, str]  # hashes of the data and the tokenizer
    given: Given = lambda _: {}
    start: Callable[[Parameters], Parameters] = dict  # from those and random others to the first parameters
    keep_weights: bool = True
    carried: Parameters = field(default_factory=dict)  # untrained parts that the finished model hands on
    baselines: Mapping[str, float] = field(default_factory=dict)  # each loss of a model that knows only frequencies
    longer: tuple[RunFolder, Record] | None = None  # a run that differs only in having more steps, and its config

    def learning_rate(self, step: int) -> float:
        return self.optimizer.learning_rate * self.optimizer.schedule.factor(step, self.steps)

    def scored_steps(self, log_every: int) -> set[int]:
        """Scoring ends a row, so runs that can share their first rows score at steps that ignore their length."""
        if self.optimizer.schedule.kind == "wsd" and self.scorings > 1:
            return {log_every * 2**power for power in range((self.steps // log_every).bit_length())} | {self.steps}
        return {math.ceil(self.steps * part / self.scorings) for part in range(1, self.scorings + 1)}


def averages(steps: Iterable[Ratios]) -> Metrics:
    """Each metric over several steps; None where nothing was counted."""
    return {name: top / bottom if bottom else None for name, (top, bottom) in _sums(steps).items()}


def _sums(steps: Iterable[Ratios]) -> dict[str, list[float]]:
    """Added in order, so that the sum of the first steps can stand in for them."""
    fetched = jax.device_get(list(steps))
    return {name: np.cumsum([ratios[name] for ratios in fetched], 0, float)[-1].tolist() for name in fetched[0]}


def train(job: Job, run: RunFolder, execution: Execution) -> dict[str, Any]:
    """Trains from the newest checkpoint on, and writes the result. Every host calls this, within `claimed`."""
    with signals.handled() as stop, explaining_a_full_disk(run.path), ExitStack() as stack:
        stack.enter_context(job.trainer.explaining_memory())
        leg, earlier = {**code_provenance(), **job.trainer.describe()}, on_first(lambda: legs(run.provenance()))
        provenance = {**leg, **job.inputs, "baselines": dict(job.baselines), "legs": earlier}
        on_first(lambda: run.write("provenance.json", provenance))
        checkpoints = stack.enter_context(closing(Checkpoints(run)))
        log = _Log(job, run)
        state = _first_state(job, run, checkpoints, log)
        provenance["legs"] = [*earlier, {"step": log.done, "seconds": log.seconds, **leg}]
        on_first(lambda: run.write("provenance.json", provenance))
        on_first(lambda: log.watchers.extend(map(stack.enter_context, _watchers(job, run, execution, log.done))))
        scores = _steps(job, state, log, checkpoints, execution, stop)
        checkpoints.wait()

        if scores is None:
            logger.warning(f"{job.label}: diverged by step {log.step:,}. Try a lower learning rate.")
        result = {
            "state": "diverged" if scores is None else "finished",
            "steps": log.step,
            **job.spent(log.step),
            "convention": job.convention,
            "seconds": log.seconds,
            "device_hours": device_hours(provenance["legs"], log.seconds),
            "metrics": scores or {},
        }
        on_first(lambda: run.write("result.json", result))
        on_first(run.drop_steps)
        stop.unsaved = False
        if hosts.anyone(bool(stop.number))[0]:
            stop.leave()
    return on_first(lambda: result)


def _first_state(job: Job, run: RunFolder, checkpoints: Checkpoints, log: "_Log") -> State:
    steps, batch = on_first(run.saved_steps), job.batch(0)
    restored = checkpoints.restore(steps, job.trainer.abstract_state(batch)) if steps else None
    step, state, notes = restored or (0, job.trainer.initial_state(job.seed, job.start, job.given), {})
    if step:
        logger.info(f"{job.label}: resuming at step {step:,} of {job.steps:,}")
    log.resume(step, notes)
    return state


def _watchers(job: Job, run: RunFolder, execution: Execution, step: int) -> Iterator[Any]:
    """Contexts that each yield a function of a row."""
    if execution.tensorboard:
        yield dashboards.tensorboard(run, step)
    if execution.wandb:
        yield dashboards.weights_and_biases(run, execution.wandb, job.label)
    yield progress(job.label, step, job.steps)


def _steps(
    job: Job, state: State, log: "_Log", checkpoints: Checkpoints, execution: Execution, stop: signals.Stop
) -> Metrics | None:
    """The last scores, or None if the run diverged."""
    scored, trunk = job.scored_steps(execution.log_every), job.optimizer.schedule.trunk(job.steps)
    first, alone, scores, saved_at = log.done, jax.process_count() == 1, None, time.monotonic()
    with ExitStack() as profiling:
        for done in range(first, job.steps + 1):
            stop.unsaved = done > first
            if job.longer and done == trunk > 0:
                checkpoints.wait()
                _hand_over(state, log, *job.longer)
            at_row, stopping, due = done % execution.log_every == 0, alone and bool(stop.number), False
            if at_row and done > first:  # hosts must agree on what depends on a clock or a signal
                checkpoints.check()
                late = time.monotonic() - saved_at >= 60 * execution.checkpoint_minutes
                stopping, due = hosts.anyone(bool(stop.number), late and done < job.steps)
            if done in scored and log.pending and not stopping:
                scores = None
                with stop.interrupting() if alone else nullcontext():
                    scores = job.score(state.parameters)
                stopping = scores is None
            # A row that lacks its scores stays open in the checkpoint.
            ready = not stopping if done in scored else at_row and (due or stopping)
            if ready and log.pending and not log.write(scores if done in scored else None):
                return None
            if (due or stopping) and done > first:
                checkpoints.save(done, state, log.notes())
                saved_at = time.monotonic()
            if stopping:
                checkpoints.wait()
                logger.info(f"{job.label}: stopped at step {done:,} of {job.steps:,}")
                stop.leave()
            if done == job.steps:
                break

            if execution.profile and hosts.is_first() and done - first in (1, 1 + execution.profile):
                jax.block_until_ready(state)  # the first step, which compiles, is left out
                profiling.close()
                if done == first + 1:
                    profiling.enter_context(_profile(log.run))
            state, ratios = job.trainer.step(state, job.batch(done), Clock(job.seed, done, job.learning_rate(done)))
            # The host waits a step late, so the device already has its next step, and never more than that.
            if log.pending and at_row and not log.write():
                return None
            log.add(ratios)

    # A loss is from before its update, so it does not show weights that blew up in the last one.
    if not _finite(state.parameters):
        return None
    if job.keep_weights:
        finished = job.trainer.learner.objective.finished_parameters(state.parameters)
        checkpoints.save_final(job.trainer.place(job.carried) | finished)
    return scores


def _hand_over(state: State, log: "_Log", longer: RunFolder, config: Record) -> None:
    """Leaves `longer` as if it had come this far itself and been stopped, unless it is ahead or at work."""

    def copy_history() -> bool:
        if max(longer.saved_steps(), default=0) > log.done:
            return False
        longer.drop_steps()
        log.run.log.flush()
        write_bytes(
            longer.path / "metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in log.run.metrics()).encode()
        )
        longer.write("provenance.json", {**(log.run.provenance() or {}), "waiting": True})
        return True

    notes = log.notes()
    with suppress(Busy), claimed(longer, config) as result, closing(Checkpoints(longer)) as checkpoints:
        if not result and on_first(copy_history):
            checkpoints.save(log.done, state, notes)
            checkpoints.wait()


def _finite(tree: Any) -> bool:
    """Each host looks at its own shards."""
    shards = [shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards if shard.replica_id == 0]
    return not hosts.anyone(not all(np.isfinite(shard.data).all() for shard in shards))[0]


@contextmanager
def _profile(run: RunFolder) -> Iterator[None]:
    remove(run.path / "profile")
    with new_folder(run.path / "profile") as folder, jax.profiler.trace(folder):
        yield


class _Log:
    """Turns steps' metrics into rows of metrics.jsonl. Every host follows them, and the first one writes."""

    def __init__(self, job: Job, run: RunFolder) -> None:
        self._job, self.run = job, run
        self.watchers: list[dashboards.Send] = []
        self.done = 0  # steps taken
        self.step = 0  # of the last row
        self.seconds = 0.0  # until the last row
        self.pending: list[Any] = []  # the metrics of the steps since
        self._first_loss: float | None = None
        self._clock = 0.0

    def resume(self, step: int, notes: Record) -> None:
        """Goes back to what was known at a checkpoint."""

        def ends() -> list:
            self.run.log.rewind(step)
            return [self.run.log.first() or {}, self.run.last_metrics() or {}]

        first, last = on_first(ends)
        self.done, self.step, self.pending = step, notes.get("row", step), notes.get("pending", [])
        self.seconds, self._first_loss = last.get("seconds", 0.0), first.get("loss")
        self._clock = time.monotonic() - notes.get("elapsed", 0.0)

    def _append(self, row: Record) -> None:
        self.run.lease.confirm()
        self.run.log.append(row)

    def notes(self) -> Record:
        """The open row, which a checkpoint between two rows must keep."""
        pending = [_sums(self.pending)] if self.pending else []
        return {"row": self.step, "pending": pending, "elapsed": time.monotonic() - self._clock}

    def add(self, ratios: Ratios) -> None:
        if self.pending:
            jax.block_until_ready(self.pending[-1]["loss"][0])
        self.pending.append(ratios)
        self.done += 1

    def write(self, scores: Metrics | None = None) -> bool:
        """Logs the steps since the last row, and says whether the run is still healthy."""
        metrics = averages(self.pending) | {f"validation_{name}": value for name, value in (scores or {}).items()}
        spent, before = self._job.spent(self.done), self._job.spent(self.step)
        elapsed = time.monotonic() - self._clock
        self.step, self.pending, self.seconds, self._clock = (
            self.done,
            [],
            self.seconds + elapsed,
            self._clock + elapsed,
        )
        if not all(value is None or math.isfinite(value) for value in metrics.values()):
            return False
        row = {
            "step": self.step,
            **spent,
            **metrics,
            "learning_rate": self._job.learning_rate(self.step - 1),
            "tokens_per_second": (spent["tokens"] - before["tokens"]) / elapsed,
            "seconds": self.seconds,
        }
        on_first(lambda: self._append(row))  # so that every host learns of a lost lease or a full disk
        for send in self.watchers:
            send(row)
        loss = metrics["loss"] or 0.0
        self._first_loss = self._first_loss or loss
        return loss <= DIVERGENCE * max(self._first_loss, 1)
