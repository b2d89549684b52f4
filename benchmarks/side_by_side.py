"""Times isoflop beside Transformers on PyTorch, with the same model, batch, dropout and data.

Each contender has its own process. They take turns, so a change in the machine's speed reaches them all.
"""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from benchmarks.contender import Variant
from benchmarks.works import WORKS, Work

PEERS = {
    "eager": Variant(),
    "eager-micro": Variant(micro_batches=4),
    "compiled": Variant(compiled=True),
    "compiled-micro": Variant(compiled=True, micro_batches=4),
    "compiled-eager-dropout": Variant(compiled=True, eager_dropout=True),
    "compiled-cuda-graphs": Variant(compiled=True, cuda_graphs=True),
}
# glibc keeps large freed blocks, so that a step does not pay for fresh pages. isoflop does this for itself.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**62), "MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}
TURN_SECONDS = 1.0  # quick steps are timed several at once, so that a GPU's queue stays full
PAUSE_SECONDS = 0.3  # OpenMP threads spin for up to 0.2 s after their work, and would slow the next contender

ROOT = Path(__file__).parents[1]

Result = dict[str, Any]
progress = Console(stderr=True, highlight=False)


class Contender:
    """A process that has built its model and warmed up. `stack` ends it."""

    def __init__(self, name: str, work: Work, folder: str, stack: ExitStack) -> None:
        progress.print(f"  starting {name}")
        self.name, self.work, self._folder, self._stack = name, work, folder, stack
        self.speeds: list[float] = []
        self.first_seconds = self._start()
        if work.kind != "finetuning":
            seconds = self._repeat(1)  # the heap is still growing, and CUDA graphs are recorded now
            self.repeats = 1 if seconds > 3 * TURN_SECONDS else math.ceil(TURN_SECONDS / self._repeat(1))

    def take_turn(self) -> None:
        time.sleep(PAUSE_SECONDS)
        if self.work.kind == "finetuning":  # the whole command counts, with the compile caches that the first one left
            self.process.terminate()
            self.speeds.append(self.work.amount / self._start())
        else:
            self.speeds.append(self.repeats * self.work.amount / self._repeat(self.repeats))

    def result(self) -> Result:
        speeds = {"speed": statistics.median(self.speeds), "rounds": self.speeds}
        return {"name": self.name, **speeds, "first_seconds": self.first_seconds, **self.facts}

    def _start(self) -> float:
        """The seconds from starting a process to its first result."""
        environment = {
            **os.environ,
            **(KEEP_MEMORY if self.name in PEERS else {}),
            # Everyone shares one GPU.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        settings = json.dumps([asdict(self.work), asdict(PEERS.get(self.name, Variant())), self._folder])
        command = [sys.executable, "-m", f"benchmarks.{'peer' if self.name in PEERS else 'isoflop'}_side", settings]
        start, pipe = time.perf_counter(), subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment, cwd=ROOT)
        self._stack.callback(self.process.wait)
        self._stack.callback(self.process.terminate)
        self._repeat(1)
        return time.perf_counter() - start

    def _repeat(self, repeats: int) -> float:
        """The seconds that it took."""
        assert self.process.stdin and self.process.stdout
        print(repeats, file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.name} ended with status {self.process.wait()}. If memory ran out, name fewer --peers.")
        self.facts = json.loads(line)
        if not math.isfinite(self.facts["figure"]):
            sys.exit(f"The result of {self.name} is {self.facts['figure']}, so its timings would mean nothing.")
        return self.facts.pop("seconds")


def promising_peers(work: Work, device: str) -> list[str]:
    if device != "cpu":
        return ["eager", "compiled", "compiled-cuda-graphs"]
    if work.kind != "pretraining":
        return ["eager", "compiled"]
    # Micro-batches keep activations in the cache, but a few rows do not repay another pass over the gradients.
    micro = ["eager-micro", "compiled-micro"] if work.batch >= 16 and work.batch % 4 == 0 else []
    return ["eager", "compiled", *micro, *(["compiled-eager-dropout"] if work.dropout else [])]


def measure(work: Work, peers: list[str] | None, rounds: int) -> list[Result]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if work.kind != "pretraining":
            writing = [sys.executable, "-m", "benchmarks.material", json.dumps(asdict(work)), folder]
            subprocess.run(writing, check=True, cwd=ROOT)
        ours = Contender("isoflop", work, folder, stack)
        contenders = [ours]
        for name in peers or promising_peers(work, ours.facts["device"]):
            contenders.append(peer := Contender(name, work, folder, stack))
            for fact in ("parameters", "device"):
                if ours.facts[fact] != peer.facts[fact]:
                    sys.exit(
                        f"The sides differ in {fact}: {ours.facts[fact]} for isoflop, {peer.facts[fact]} for {name}."
                    )
            figures = ours.facts["figure"], peer.facts["figure"]
            if work.kind in ("prediction", "decoding") and not math.isclose(*figures, rel_tol=1e-5):
                sys.exit(f"isoflop and {name} give different answers, summed up as {figures}.")
        progress.print(f"  timing {rounds} rounds")
        for index in range(rounds):
            # Nobody always follows the same neighbour.
            for contender in reversed(contenders) if index % 2 else contenders:
                contender.take_turn()
    results = [contender.result() for contender in contenders]
    fastest_peer = max(result["speed"] for result in results[1:])
    return [{**result, "ratio": result["speed"] / fastest_peer} for result in results]


def processor() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} cores"


def table(name: str, work: Work, results: list[Result]) -> Table:
    ours, peer = results[:2]
    hardware = processor() if ours["device"] == "cpu" else f"{ours['device']} with {processor()}"
    headers = [f"{work.unit}/s", "range", "ratio", "first", "peak GB"]
    shown = Table(
        Column("", no_wrap=True),
        *(Column(header, justify="right") for header in headers),
        title=f"{name}: {work.kind}, {work.batch:,} x {work.length} tokens",
        caption=f"{ours['parameters']:,} parameters on {hardware}. "
        f"{ours['software']} in {ours['dtype']}; {peer['software']} in {peer['dtype']}. "
        f"Median and range of {len(ours['rounds'])} rounds; the ratio is to the fastest peer. "
        "The first result includes start-up and compiling, with any compile caches already on disk.",
        caption_justify="left",
    )
    for result in results:
        shown.add_row(
            result["name"],
            f"{result['speed']:,.0f}",
            f"{min(result['rounds']):,.0f}-{max(result['rounds']):,.0f}",
            f"{result['ratio']:.2f}x",
            f"{result['first_seconds']:.0f} s",
            f"{result['peak_bytes'] / 1e9:.1f}",
            style="bold" if result is ours else None,
        )
    return shown


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.side_by_side", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"{', '.join(WORKS)} (default: all)")
    parser.add_argument("--batch", type=positive, help="rows (default: the work's own)")
    parser.add_argument("--length", type=positive, help="tokens in a row (default: the work's own)")
    parser.add_argument("--rounds", type=positive, default=5, help="timed turns for each contender (default: 5)")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="default: those that may be fastest on this device")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each work in place of a table")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.works if name not in WORKS]:
        parser.error(f"unknown work {unknown[0]!r}; choose from {', '.join(WORKS)}")

    for name in arguments.works or WORKS:
        work = WORKS[name]
        work = replace(work, batch=arguments.batch or work.batch, length=arguments.length or work.length)
        progress.print(name)
        results = measure(work, arguments.peers, arguments.rounds)
        if arguments.json:
            print(json.dumps({"work": name, **asdict(work), "processor": processor(), "results": results}), flush=True)
        else:
            Console().print(table(name, work, results))


if __name__ == "__main__":
    main()
