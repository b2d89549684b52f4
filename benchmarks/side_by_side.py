"""Times isoflop beside Transformers on PyTorch, with the same model, batch, dropout and data.

Each contender has its own process. They take turns, so a change in the machine's speed reaches them all.
Each row is added to the file of results as it ends, and `python -m benchmarks.table` prints that file again.
"""

import argparse
import fnmatch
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
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.commands import START_UPS, cold_and_warm, quick_commands
from benchmarks.contender import ROOT, Variant, environment
from benchmarks.material import written
from benchmarks.table import COMMANDS, RESULTS, show
from benchmarks.works import WORKS, Work, add_sizes, positive, sized

PEERS = {
    "eager": Variant(),
    "eager-micro": Variant(micro_batches=4),
    "compiled": Variant(compiled=True),
    "compiled-blocks": Variant(compiled=True, by_block=True, eager_dropout=True),
    "compiled-micro": Variant(compiled=True, micro_batches=4),
    "compiled-eager-dropout": Variant(compiled=True, eager_dropout=True),
    "compiled-cuda-graphs": Variant(compiled=True, cuda_graphs=True),
}
BARE_KINDS = ("preparing", "loop")  # their only peer is "bare", and each has its own module
# glibc keeps large freed blocks, in huge pages, so that a step does not pay for fresh ones. isoflop does so on a CPU.
# PyTorch allocates in the main thread, so it needs no single arena, in which its tokenizer would be three times slower.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**62), "MALLOC_MMAP_MAX_": "0"}
KEEP_MEMORY |= {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
TURN_SECONDS = 1.0  # quick steps are timed several at once, so that a GPU's queue stays full
SLOW_SECONDS = 2.0  # a work that takes isoflop longer gets fewer rounds
WARM_UPS = 4  # the most turns in a row that go uncounted
PAUSE_SECONDS = 0.25  # OpenMP threads spin for up to 0.2 s after their work, and would slow the next contender

Result = dict[str, Any]


class Failure(Exception):
    """A contender's timings are missing, or would mean nothing."""


class Contender:
    """A process that does the work when asked. `stack` ends it."""

    def __init__(self, name: str, work: Work, folder: Path, stack: ExitStack, cache: str | None = None) -> None:
        self.name, self.work, self._stack, self._repeats = name, work, stack, 1
        self.speeds: list[float] = []
        self.facts: Result = {}
        module = work.kind if work.kind in BARE_KINDS else "peer_side" if name in PEERS else "isoflop_side"
        variant = PEERS.get(name, Variant(bare=name == "bare"))
        self._settings = json.dumps([module, asdict(work), asdict(variant), str(folder)])
        self._environment = environment(cache) | (KEEP_MEMORY if name in PEERS else {})

    def start(self) -> None:
        """Returns at once, while the process works out its first result."""
        self.stop()
        command, pipe = [sys.executable, "-m", "benchmarks.contender", self._settings], subprocess.PIPE
        self._started = time.time()
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self._environment, cwd=ROOT)
        self._stack.callback(self.stop)
        self._ask(1)

    def stop(self) -> None:
        if process := vars(self).pop("_process", None):
            process.terminate()
            process.communicate()

    def first_result(self) -> float:
        """Waits for it, and returns the seconds since the process was started."""
        return self._read()["answered"] - self._started

    def take_turn(self) -> None:
        time.sleep(PAUSE_SECONDS)
        if self.work.kind == "finetuning":  # the whole command counts, with the compile caches that the first one left
            self.start()
            return self.speeds.append(self.work.amount / self.first_result())
        for left in reversed(range(WARM_UPS + 1)):
            self._ask(self._repeats)
            answer = self._read()
            if not left or not (answer["compiled"] or (not self.speeds and answer["seconds"] < TURN_SECONDS / 2)):
                break
            if not answer["compiled"]:
                self._repeats = math.ceil(self._repeats * TURN_SECONDS / answer["seconds"])
        self.facts["keeps_compiling"] = answer["compiled"] or self.facts.get("keeps_compiling", False)
        self.speeds.append(self._repeats * self.work.amount / answer["seconds"])

    def count_products(self) -> None:
        self._ask("products")
        self._read()

    def result(self) -> Result:
        facts = {name: fact for name, fact in self.facts.items() if name not in ("seconds", "answered", "compiled")}
        return {"name": self.name, "speed": statistics.median(self.speeds), "rounds": self.speeds, **facts}

    def _ask(self, request: int | str) -> None:
        assert self._process.stdin
        if self._process.poll() is None:  # reading its answer says what became of it
            print(request, file=self._process.stdin, flush=True)

    def _read(self) -> Result:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise Failure(f"{self.name} ended with status {self._process.wait()}")
        self.facts |= json.loads(line)
        if not math.isfinite(self.facts["figure"]):
            raise Failure(f"the result of {self.name} is {self.facts['figure']}")
        return self.facts

    def require_same_work(self, ours: "Contender") -> None:
        for fact in ("parameters", "device"):
            if self.facts[fact] != ours.facts[fact]:
                raise Failure(f"{fact}: {self.facts[fact]} for {self.name}, but {ours.facts[fact]} for isoflop")
        figures = self.facts["figure"], ours.facts["figure"]
        if self.work.kind in ("prediction", "decoding") and not math.isclose(*figures, rel_tol=1e-5):
            raise Failure(f"{self.name} and isoflop give different answers, summed up as {figures}")


def promising_peers(work: Work, on_gpu: bool) -> list[str]:
    if on_gpu:  # prediction's batches are large and each has its own shape, so CUDA graphs have nothing to save
        return ["eager", "compiled", *(["compiled-cuda-graphs"] if work.kind != "prediction" else [])]
    is_deep = work.kind == "pretraining" and work.model != "modern-tiny"
    return ["eager", "compiled-blocks" if is_deep else "compiled"]


def measure(work: Work, names: list[str], rounds: int | None, together: bool) -> Result:
    """isoflop's result and then those of the peers. A peer that fails is named, and the others go on."""
    failures = []

    def attempt(peer: Contender, action: Any) -> None:
        try:
            action(peer)
        except Failure as failure:
            failures.append(str(failure))
            peers.remove(peer)
            peer.stop()

    def start_alone(contender: Contender) -> None:
        contender.start()
        contender.facts["first_seconds"] = contender.first_result()

    with ExitStack() as stack:
        folder = stack.enter_context(written(work))
        cache = None if together else stack.enter_context(tempfile.TemporaryDirectory())
        ours, *peers = (Contender(name, work, folder, stack, cache) for name in ("isoflop", *names))
        if not together:
            if work.kind != "preparing":
                start_alone(ours)
                ours.facts |= {"cold_seconds": ours.facts["first_seconds"], "cold_bytes": ours.facts["peak_bytes"]}
            start_alone(ours)
            for peer in [peer for peer in peers if peer.name == "eager"]:
                attempt(peer, start_alone)
        for contender in (waiting := [each for each in (ours, *peers) if not each.facts]):
            contender.start()
        for contender in waiting:
            ours.first_result() if contender is ours else attempt(contender, Contender.first_result)
        for peer in list(peers):
            attempt(peer, lambda peer: peer.require_same_work(ours))
        if work.kind == "finetuning":  # a start alone with nothing left to compile is a round already
            for contender in (each for each in (ours, *peers) if "first_seconds" in each.facts):
                contender.speeds.append(work.amount / contender.facts["first_seconds"])

        if not ours.speeds:
            ours.take_turn()
        rounds = rounds or (3 if work.amount / ours.speeds[0] > SLOW_SECONDS else 5)
        for index in range(rounds):
            # Nobody always follows the same neighbour.
            for contender in [ours, *peers][:: -1 if index % 2 else 1]:
                if len(contender.speeds) <= index:
                    ours.take_turn() if contender is ours else attempt(contender, Contender.take_turn)
        if not peers:
            raise Failure("; ".join(failures))
        for contender in (ours, peers[0]) if work.kind == "pretraining" else ():
            time.sleep(PAUSE_SECONDS)
            contender.count_products()
    results = [contender.result() for contender in (ours, *peers)]
    fastest = max(result["speed"] for result in results[1:])
    return {"results": [{**result, "ratio": result["speed"] / fastest} for result in results], "failures": failures}


def processor() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} cores"


def has_gpu() -> bool:
    """Asked in another process, so that this one holds none of the GPU's memory."""
    question = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.check_output(question, text=True, env=environment()).split()[-1] == "gpu"


def main(line: list[str] | None = None) -> None:
    known = [*WORKS, COMMANDS, *START_UPS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.side_by_side", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"{', '.join(known)}, or patterns (default: all)")
    add_sizes(parser)
    parser.add_argument("--rounds", type=positive, help="timed turns for each contender (default: 5, or 3 if slow)")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="default: those that may be fastest on this device")
    parser.add_argument("--together", action="store_true", help="start all at once, and time no first steps")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the JSON Lines file to add to")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each work in place of the table")
    arguments = parser.parse_args(line)
    if unknown := [pattern for pattern in arguments.works if not fnmatch.filter(known, pattern)]:
        parser.error(f"unknown work {unknown[0]!r}; choose from {', '.join(known)}")
    on_gpu, failures = has_gpu(), []
    names = [name for pattern in arguments.works for name in fnmatch.filter(known, pattern)]
    arguments.results.parent.mkdir(parents=True, exist_ok=True)

    for name in dict.fromkeys(names or known):
        if name in WORKS and not WORKS[name].targets[on_gpu] and name not in arguments.works:
            continue
        print(f"Timing {name}", file=sys.stderr, flush=True)
        record: Result = {"work": name, "processor": processor(), "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M}"}
        try:
            if name == COMMANDS:
                record["seconds"] = quick_commands(arguments.rounds or 5)
            elif name in START_UPS:
                command, work = START_UPS[name][0], sized(WORKS[START_UPS[name][1]], arguments, on_gpu)
                seconds = cold_and_warm(command, work, arguments.rounds or 3)
                record |= {"command": command, "on_gpu": on_gpu, "cold": seconds[0], "warm": seconds[1:]}
            else:
                work = sized(WORKS[name], arguments, on_gpu)
                peers = ["bare"] if work.kind in BARE_KINDS else arguments.peers or promising_peers(work, on_gpu)
                record |= asdict(work) | measure(work, peers, arguments.rounds, arguments.together)
        except (Failure, subprocess.CalledProcessError) as failure:
            failures.append(f"{name} was not measured: {failure}.")
            continue
        failures += [f"{name} lacks a peer: {failure}." for failure in record.get("failures", ())]
        with arguments.results.open("a") as file:
            print(json.dumps(record), file=file)
        if arguments.json:
            print(json.dumps(record), flush=True)
    if not arguments.json and arguments.results.exists():
        show(arguments.results)
    if failures:
        sys.exit("\n".join([*failures, "If memory ran out, name fewer --peers."]))


if __name__ == "__main__":
    main()
