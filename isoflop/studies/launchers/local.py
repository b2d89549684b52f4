"""A study on this machine, in long-lived workers that each have a GPU, a share of one, or a core."""

import logging
import os
import selectors
import shutil
import subprocess
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import isoflop
from isoflop.errors import UserError
from isoflop.runs import signals
from isoflop.settings import require
from isoflop.studies.launchers.launch import ENVIRONMENT, ON_CPU, PREPARE, Draft, Jobs, Submission, command

if TYPE_CHECKING:
    from isoflop.studies.report import Report

logger = logging.getLogger(__name__)

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
JAX_FRACTION = 0.75  # of a GPU's memory, which JAX takes unless told otherwise

Job = tuple[str, int]  # a stage and an index


@dataclass(frozen=True)
class Slot:
    """Where a worker runs."""

    name: str
    environment: dict[str, str] = field(default_factory=dict)
    core: int | None = None


def run(draft: Draft, per_gpu: int, throttle: int | None, dry_run: bool) -> "Report | Submission":
    places, stages = slots(per_gpu)[:throttle], draft.launch.stages
    summary = f"One worker on each of: {', '.join(slot.name for slot in places)}"
    if dry_run:
        counts = (f"{jobs.stage}: {len(jobs.indices)} job{'s' * (len(jobs.indices) > 1)}" for jobs in stages)
        return Submission(draft.folder, "\n".join([summary, *counts]))
    draft.keep()
    logger.info(f"{summary}. Logs: {draft.folder / 'logs'}")
    if failed := _work(draft.folder, [Slot("the CPU", draft.launch.on_cpu)], [[deque([(PREPARE, 0)])]]):
        raise UserError(f"The study's data could not be prepared.\n{failed[0]}")
    failed = _work(draft.folder, places, _rounds(stages[1:-1]))
    written = isoflop.report(draft.launch.out)
    heading = f"Some jobs failed, and the same command tries them again. The others' report is in {written.folder}."
    require(not failed, "\n".join([heading, *failed]))
    return written


def slots(per_gpu: int = 1) -> list[Slot]:
    """Ordered so that the first workers have a GPU each."""
    if gpus := _gpus():
        share = {FRACTION: f"{float(os.environ.get(FRACTION, JAX_FRACTION)) / per_gpu:.4f}"} if per_gpu > 1 else {}
        return [Slot(f"GPU {gpu}", {"CUDA_VISIBLE_DEVICES": gpu, **share}) for gpu in gpus] * per_gpu
    require(per_gpu == 1, "--per-gpu needs an NVIDIA GPU, and none is visible. Without it, each core gets a worker.")
    if not hasattr(os, "sched_getaffinity"):  # macOS cannot pin a process
        return [Slot("a core", ON_CPU | {"JAX_NUM_CPU_DEVICES": "1"})] * (os.cpu_count() or 1)
    return [Slot(f"core {core}", ON_CPU, core) for core in sorted(os.sched_getaffinity(0))]


def _gpus() -> list[str]:
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:  # CUDA reads it up to an invalid entry
        return list(
            takewhile(lambda gpu: gpu.isdigit() or gpu[:4] in ("GPU-", "MIG-"), map(str.strip, visible.split(",")))
        )
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]  # its numbers need not be CUDA's
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    problem = (listed.stdout + listed.stderr).strip()
    require(listed.returncode == 0, f"nvidia-smi failed: {problem}\nSet CUDA_VISIBLE_DEVICES, or JAX_PLATFORMS=cpu.")
    return listed.stdout.split()


def _rounds(stages: Sequence[Jobs]) -> list[list[deque[Job]]]:
    """Chains of jobs that can run side by side. One that needs only its partner follows it on the same worker."""
    rounds: list[dict[int, deque[Job]]] = []
    for jobs in stages:
        if not jobs.paired:
            rounds.append({})
        for index in jobs.indices:
            rounds[-1].setdefault(index, deque()).append((jobs.stage, index))
    return [list(chains.values()) for chains in rounds]


def _work(folder: Path, places: Sequence[Slot], rounds: Sequence[Sequence[deque[Job]]]) -> list[str]:
    """Runs the rounds in turn, and describes each job that failed."""
    workers, failed = [_Worker(folder, slot) for slot in places], []
    with signals.handled():
        try:
            for chains in rounds:
                failed += _round(workers, deque(chains))
        finally:
            for worker in workers:
                worker.dismiss()
            for worker in workers:
                worker.wait()
    return failed


def _round(workers: Sequence["_Worker"], waiting: deque[deque[Job]]) -> list[str]:
    failed, idle, total = [], deque(workers), len(waiting)
    with selectors.DefaultSelector() as busy:
        while waiting or busy.get_map():
            while waiting and idle:
                worker, chain = idle.popleft(), waiting.popleft()
                busy.register(worker.begin(*chain[0]), selectors.EVENT_READ, (worker, chain))
            for key, _ in busy.select():
                busy.unregister(key.fileobj)
                worker, chain = key.data
                stage, index = chain.popleft()
                if failure := worker.failure():
                    failed.append(f"{stage} {index} failed on {worker.slot.name}: {failure}")
                    logger.warning(failed[-1])
                elif chain:
                    busy.register(worker.begin(*chain[0]), selectors.EVENT_READ, key.data)
                    continue
                else:
                    left = len(waiting) + len(busy.get_map())
                    logger.info(f"{stage} {index} is done on {worker.slot.name} ({total - left} of {total})")
                idle.append(worker)
    return failed


class _Worker:
    """A process that reads a job from each line of its input, and answers with a line. A failure ends it."""

    def __init__(self, folder: Path, slot: Slot) -> None:
        self._folder, self.slot = folder, slot
        self._process: subprocess.Popen | None = None
        self._log: Path | None = None  # of the job in hand

    def begin(self, stage: str, index: int) -> int:
        """Returns the descriptor that becomes readable when the job ends."""
        if self._process is None or self._process.poll() is not None:
            # In a session of its own, so that Ctrl-C reaches it once, through this process.
            self._process = subprocess.Popen(
                command("jobs", self._folder),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=os.environ | ENVIRONMENT | self.slot.environment,
                start_new_session=True,
            )
            if self.slot.core is not None:  # it starts no thread before its first job
                os.sched_setaffinity(self._process.pid, {self.slot.core})
        assert self._process.stdin and self._process.stdout
        self._log = self._folder / "logs" / f"{stage}-{index}.log"
        self._log.touch()
        with suppress(BrokenPipeError):  # `failure` reports it
            self._process.stdin.write(f"{stage} {index}\n".encode())
        return self._process.stdout.fileno()

    def failure(self) -> str | None:
        assert self._process and self._process.stdout and self._log
        log, self._log = self._log, None
        if self._process.stdout.readline():
            return None
        status = self.wait()
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"{f'killed by signal {-status}' if status < 0 else last or f'status {status}'} (log: {log})"

    def dismiss(self) -> None:
        """An idle worker leaves at the end of its input. A busy one saves first."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            if self._log:
                self._process.terminate()

    def wait(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        with process:
            return process.wait()
