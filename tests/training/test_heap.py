import platform
import subprocess
import sys

import pytest

STEPS = """
import ctypes
import re
from pathlib import Path

from isoflop.training.heap import ALIGNING_BYTES, keep_memory, make_room

libc, size = keep_memory(), 2**27


def resident():
    return 1024 * int(re.search(r"VmRSS:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / size


def step(size):
    make_room(size, 1)
    kept = resident()
    block = libc.malloc(size + ALIGNING_BYTES)
    ctypes.memset(block, 1, size)
    libc.realloc(libc.malloc(size), 1)  # what is left above the block keeps its place from growing
    peak = resident()
    libc.free(block)
    return kept - start, peak - start


start = resident()
print(max(step(size + 2**20 * turn)[1] for turn in range(5)), step(size + 2**22)[0])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")
def test_memory_that_a_step_cannot_use_again_is_given_back_and_other_memory_is_kept(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    peak, kept = map(float, subprocess.check_output([sys.executable, "-c", STEPS], text=True).split())
    assert peak < 1.5  # and not 5
    assert kept > 0.9
