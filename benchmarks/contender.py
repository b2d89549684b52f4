"""One contender's process, and what all of them share. It imports neither JAX nor PyTorch, so none pays for both."""

import importlib
import json
import os
import re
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
    by_block: bool = False  # the layers share one compiled program, so compiling takes no longer for a deeper model
    micro_batches: int = 1
    eager_dropout: bool = False  # compiled code calls PyTorch's own random kernels in place of generated ones
    cuda_graphs: bool = False
    bare: bool = False  # the tokenizer or the step, with nothing around it


@dataclass(frozen=True)
class Side:
    run: Callable[[], SupportsFloat]  # does the work once, and gives a figure of its result; it need not wait
    software: str
    parameters: int
    dtype: str = "float32"
    device: str = "cpu"  # or the accelerator's name
    wait: Callable[[], object] = lambda: None  # for the device
    device_memory: Callable[[], int | None] = lambda: None  # peak bytes on the accelerator, if there is one
    compilations: Callable[[], int] = lambda: 0  # so far
    products: Callable[[], dict[str, float]] = dict  # FLOPs of one run, and the ceiling; asked for after all timing


def random_tokens(shape: tuple[int, ...], vocabulary_size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(FIRST_WORD, vocabulary_size - SENTINELS, shape, dtype=np.int32)


def product_speed(multiply: Callable[[], object], flops: float) -> float:
    """FLOP/s of the quickest call in about half a second."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 0.5:
        start = time.perf_counter()
        multiply()
        times.append(time.perf_counter() - start)
    return flops / min(times)


def environment(cache: str | None = None) -> dict[str, str]:
    """For a timed process, with this folder as its compile cache. All share one GPU."""
    return {
        **os.environ,
        **({"JAX_COMPILATION_CACHE_DIR": cache} if cache else {}),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def peak_resident() -> int:
    """In bytes. On Linux, `getrusage` would start from the peak of the process that started this one."""
    if sys.platform == "linux":
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def serve(module: str, work: dict, variant: dict, folder: str) -> None:
    """Answers each line of input, a number of repeats or "products", with a line of JSON. In between it sleeps."""
    # Whatever a library prints must not land among the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    build = getattr(importlib.import_module(f"benchmarks.{module}"), work["kind"])
    side = build(Work(**work), Variant(**variant), Path(folder))

    def timed(repeats: int) -> dict[str, object]:
        compilations, start = side.compilations(), time.perf_counter()
        figure = [side.run() for _ in range(repeats)][-1]
        side.wait()
        return {
            "seconds": time.perf_counter() - start,
            "answered": time.time(),
            "figure": float(figure),
            "compiled": side.compilations() > compilations,
            "peak_bytes": side.device_memory() or peak_resident(),
            **{name: getattr(side, name) for name in ("device", "software", "dtype", "parameters")},
        }

    for line in sys.stdin:
        print(json.dumps(side.products() if "products" in line else timed(int(line))), file=answers, flush=True)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
