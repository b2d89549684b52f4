"""Times isoflop's commands as whole processes, at a small and a large size."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.contender import ROOT, environment
from benchmarks.material import written
from benchmarks.works import NEW_TOKENS, Work
from isoflop.runs.folder import RunFolder

TIMED = {
    "pretrain": ("modern-tiny", "electra-small-rtd", "bert-base-128", "llama-135m"),
    "finetune": ("finetuning-sweep",),
    "predict": ("prediction-tiny", "prediction-distilbert"),
    "generate": ("t5-small-greedy-1", "llama-135m-greedy-1"),
}
START_UPS = {f"{command}:{work}": (command, work) for command, works in TIMED.items() for work in works}


def seconds(module: str, *arguments: object, cache: str | None = None) -> float:
    line, start = [sys.executable, "-m", module, *map(str, arguments)], time.perf_counter()
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL, env=environment(cache), cwd=ROOT)
    return time.perf_counter() - start


def quick_commands(rounds: int) -> dict[str, list[float]]:
    """Of those that need no JAX."""
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        run.write("config.json", {"steps": 100_000})
        rows = ({"step": step, "loss": 5.0, "seconds": step / 10} for step in range(20, 50_000, 20))
        (run.path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        lines = (["--help"], ["status", folder])
        return {line[0]: [seconds("isoflop", *line) for _ in range(rounds)] for line in lines}


def cold_and_warm(command: str, work: Work, rounds: int) -> list[float]:
    """With an empty compile cache, and then so many times again. `pretrain` is ended as its first step starts."""
    material = replace(work, kind="loop") if command == "pretrain" else work
    with written(material) as folder, tempfile.TemporaryDirectory() as cache:
        model, sizes = folder / "model", ["--batch", work.batch, "--length", work.length, "--steps", 1000]
        pretraining = ["--model", work.model, "--objective", work.objective, "--corpus", folder / "store", *sizes]
        pretraining += [f"model.layers={work.layers}"] * bool(work.layers)

        def arguments(out: Path) -> list:
            return {
                "pretrain": [*pretraining, "--out", out],
                "finetune": [model, "--task", folder / "task0", f"steps={work.steps}", "--out", out],
                "predict": [model, folder / "rows.tsv", "--out", out.with_suffix(".tsv")],
                "generate": [model, " ".join(["w200"] * work.length), "--max-new-tokens", NEW_TOKENS],
            }[command]

        module = __name__ if command == "pretrain" else "isoflop"
        return [seconds(module, command, *arguments(folder / str(turn)), cache=cache) for turn in range(1 + rounds)]


def until_first_step(arguments: list[str]) -> int:
    import jax

    from isoflop.cli.main import main
    from isoflop.training.programs import Programs

    def leave(programs: Programs, *inputs: object) -> None:
        programs.scratch_bytes(*jax.block_until_ready(inputs))  # compiles, on any device
        os._exit(0)

    with patch.object(Programs, "step", leave):
        return main(arguments) or 1


if __name__ == "__main__":
    sys.exit(until_first_step(sys.argv[1:]))
