"""Holds the memory that `isoflop plan` gives for a step against what the step really takes on one device.

python -m benchmarks.memory electra-small rtd batch=32
"""

import ctypes
import json
import re
import sys
from pathlib import Path

import jax

from isoflop.training.flops import placeholder_tokens
from isoflop.training.memory import plan_memory
from isoflop.training.requests import request
from isoflop.training.step import Clock
from isoflop.training.trainer import Trainer

STEPS = 4


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def compare(model: str, objective: str, overrides: dict[str, str]) -> dict[str, float]:
    asked = request(model, objective, {**overrides, "devices": 1})
    config, planned = asked.config, plan_memory(asked.config, asked.execution).bytes
    sizes = (placeholder_tokens(config.model), config.batch, config.length)
    trainer = Trainer(config.model, config.objective, config.optimizer, *sizes, asked.execution)
    batch = trainer.layout.placeholder
    trainer.initial_state(0)  # so that everything is compiled

    # A CPU keeps no account of its arrays, so there it is the growth of the process that is measured.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, state = resident("VmRSS"), trainer.initial_state(0)
    for step in range(STEPS):
        state, _ = jax.block_until_ready(trainer.step(state, batch, Clock(0, step, 1e-4)))
    measured = (trainer.devices[0].memory_stats() or {}).get("peak_bytes_in_use") or resident("VmHWM") - before
    return {"planned": planned, "measured": measured, "ratio": planned / measured}


if __name__ == "__main__":
    print(json.dumps(compare(*sys.argv[1:3], dict(argument.split("=") for argument in sys.argv[3:]))))
