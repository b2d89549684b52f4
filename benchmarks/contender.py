"""What the driver and both sides share. It imports neither JAX nor PyTorch, so no process pays for the other's."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import SupportsFloat

import numpy as np

from benchmarks.works import Work

ROOT = Path(__file__).parents[1]
LEARNING_RATE = 1e-4
FIRST_WORD = 200  # ids below this are left to special tokens
SENTINELS = 100  # as are this many at the end of the vocabulary
CPU_MATRIX, GPU_MATRIX = 2048, 8192  # sides of the square matrices that measure the ceiling


@dataclass(frozen=True)
class Variant:
    """One way to run the peer. Which is fastest depends on the machine, so several are timed."""

    compiled: bool = False
    micro_batches: int = 1
    eager_dropout: bool = False  # compiled code calls PyTorch's own random kernels in place of generated ones
    cuda_graphs: bool = False


@dataclass(frozen=True)
class Side:
    run: Callable[[], SupportsFloat]  # does the work once, and gives a figure of its result; it need not wait
    wait: Callable[[], object]  # for the device
    device: str  # "cpu", or the accelerator's name
    device_memory: Callable[[], int | None]  # peak bytes on the accelerator, if there is one
    software: str
    dtype: str
    parameters: int


def random_tokens(shape: tuple[int, ...], vocabulary_size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(FIRST_WORD, vocabulary_size - SENTINELS, shape, dtype=np.int32)


def product_speed(multiply: Callable[[], object], flops: float) -> float:
    """FLOP/s of the quickest call in about a second."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 1:
        start = time.perf_counter()
        multiply()
        times.append(time.perf_counter() - start)
    return flops / min(times)


def serve(*builders: Callable[[Work, Variant, Path], Side]) -> None:
    """Answers each line of input, a number of repeats, with a line of JSON. Between lines the process sleeps."""
    # Whatever a library prints must not land among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    work, variant, folder = json.loads(sys.argv[1])
    build = next(builder for builder in builders if builder.__name__ == work["kind"])
    side = build(Work(**work), Variant(**variant), Path(folder))
    facts = {name: getattr(side, name) for name in ("device", "software", "dtype", "parameters")}
    for line in sys.stdin:
        start = time.perf_counter()
        figure = [side.run() for _ in range(int(line))][-1]
        side.wait()
        seconds = time.perf_counter() - start
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        answer = {**facts, "seconds": seconds, "figure": float(figure), "peak_bytes": side.device_memory() or resident}
        print(json.dumps(answer), file=answers, flush=True)
