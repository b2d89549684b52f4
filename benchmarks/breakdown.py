"""Profiles isoflop on one work, and sets its time by kind of operation beside what the products need at the ceiling.

On a GPU, XLA_FLAGS=--xla_gpu_enable_command_buffer= tells apart the operations that would be launched together.
"""

import argparse
import cProfile
import json
import tempfile
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import jax
from rich.console import Console
from rich.table import Column, Table

from benchmarks import isoflop_side, loop, preparing
from benchmarks.contender import Variant
from benchmarks.material import written
from benchmarks.operations import timed_operations
from benchmarks.works import WORKS, Work, add_sizes, sized

HOST = "host, and between operations"


def breakdown(work: Work, top: int) -> dict:
    with written(work) as folder, tempfile.TemporaryDirectory() as trace:
        side = getattr(loop if work.kind == "loop" else isoflop_side, work.kind)(work, Variant(), folder)

        def once() -> float:
            start = time.perf_counter()
            side.run()
            side.wait()
            return time.perf_counter() - start

        for _ in range(2 if work.kind in ("pretraining", "loop") else 1):
            once()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(trace, profiler_options=options):
            total = once()
        seconds, calls, flops = timed_operations(next(Path(trace).rglob("*.xplane.pb")))
    ceiling, kinds, kind_flops = isoflop_side.ceiling(side.dtype), Counter({HOST: total - seconds.total()}), Counter()
    for operation, spent in seconds.items():
        kinds[operation.kind] += spent
        kind_flops[operation.kind] += flops[operation]

    def row(name: str, spent: float, products: int) -> dict:
        return {"name": name, "seconds": spent, "share": spent / total, "seconds_at_ceiling": products / ceiling}

    return {
        "ceiling": ceiling,
        "kinds": [row(kind, spent, kind_flops[kind]) for kind, spent in kinds.most_common()],
        "total": row("all", total, flops.total()),
        "operations": [row(f"{calls[op]} x {op.label}", spent, flops[op]) for op, spent in seconds.most_common(top)],
    }


def python_breakdown(work: Work, top: int) -> dict:
    """For work that has no products: each function's own time, with all of it done in this process."""
    with written(work) as folder, patch("isoflop.data.encoding.MOST_PROCESSES", 1):
        profile = cProfile.Profile()
        profile.runcall(preparing.preparing(work, Variant(), folder).run)
    spent, modules = Counter[str](), Counter[str]()
    for entry in profile.getstats():
        code = entry.code
        place = code if isinstance(code, str) else f"{Path(code.co_filename).name} {code.co_qualname}"
        spent[place] += entry.inlinetime
        library = "tokenizers" if "tokenizers" in place else "NumPy" if "numpy" in str(code) else "Python's own"
        is_ours = "isoflop" in str(code) and "site-packages" not in str(code)  # a checkout holds its .venv
        modules[place.split()[0] if is_ours else library] += entry.inlinetime

    def rows(counted: list[tuple[str, float]]) -> list[dict]:
        return [
            {"name": name, "seconds": seconds, "share": seconds / spent.total(), "seconds_at_ceiling": 0}
            for name, seconds in counted
        ]

    [total] = rows([("all", spent.total())])
    return {
        "ceiling": 0,
        "kinds": rows(modules.most_common()),
        "total": total,
        "operations": rows(spent.most_common(top)),
    }


def table(rows: list[dict], caption: str) -> Table:
    numbers = (Column(header, justify="right") for header in ("ms", "share", "ms at ceiling"))
    shown = Table(*numbers, "", caption=caption, box=None)
    for row in rows:
        least = f"{1000 * row['seconds_at_ceiling']:,.1f}" if row["seconds_at_ceiling"] else ""
        shown.add_row(f"{1000 * row['seconds']:,.1f}", f"{row['share']:.0%}", least, row["name"])
    return shown


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.breakdown", description=__doc__)
    parser.add_argument("work", choices=WORKS, metavar="WORK", help=", ".join(WORKS))
    add_sizes(parser)
    parser.add_argument("--top", type=int, default=25, help="single operations to list (default: 25)")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # a profile lacks the text of a cached program
    work = sized(WORKS[arguments.work], arguments, on_gpu=jax.default_backend() == "gpu")
    result = (python_breakdown if work.kind == "preparing" else breakdown)(work, arguments.top)
    if arguments.json:
        return print(json.dumps({"work": arguments.work, **asdict(work), **result}))
    console = Console(markup=False, highlight=False, width=max(Console().width, 140))
    caption = f"JAX's ceiling is {result['ceiling'] / 1e9:,.0f} GFLOP/s." * bool(result["ceiling"])
    console.print(table([*result["kinds"], result["total"]], caption))
    if result["operations"]:
        console.print(table(result["operations"], "Calls, operation, output and origin; < is the backward pass."))


if __name__ == "__main__":
    main()
