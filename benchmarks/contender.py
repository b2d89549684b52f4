"""What the driver and both sides share. It imports neither JAX nor PyTorch, so no process pays for the other's."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

LEARNING_RATE = 1e-4
FIRST_WORD = 200  # ids below this are left to special tokens
SENTINELS = 100  # as are this many at the end of the vocabulary


@dataclass(frozen=True)
class Work:
    model: str
    objective: str
    batch: int
    length: int
    dropout: float


@dataclass(frozen=True)
class Variant:
    """One way to run the peer. Which is fastest depends on the machine, so several are timed."""

    compiled: bool = False
    micro_batches: int = 1
    eager_dropout: bool = False  # compiled code calls PyTorch's own random kernels in place of generated ones
    cuda_graphs: bool = False


class Side(Protocol):
    device: str  # "cpu", or the accelerator's name
    software: str
    dtype: str
    parameters: int

    def train(self, steps: int) -> float:
        """Takes whole training steps, waits for the device, and returns the last loss."""

    def device_memory(self) -> int | None:
        """Peak bytes on the accelerator, if there is one."""


def random_tokens(shape: tuple[int, ...], vocabulary_size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(FIRST_WORD, vocabulary_size - SENTINELS, shape, dtype=np.int32)


def serve(build: Callable[[Work, Variant], Side]) -> None:
    """Answers each line of input, a number of steps, with a line of JSON. Between lines the process sleeps."""
    # Whatever a library prints must not land among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    work, variant = json.loads(sys.argv[1])
    side = build(Work(**work), Variant(**variant))
    facts = {name: getattr(side, name) for name in ("device", "software", "dtype", "parameters")}
    for line in sys.stdin:
        start = time.perf_counter()
        loss = side.train(int(line))
        seconds = time.perf_counter() - start
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        answer = {**facts, "seconds": seconds, "loss": loss, "peak_bytes": side.device_memory() or resident}
        print(json.dumps(answer), file=answers, flush=True)
