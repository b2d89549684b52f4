"""Has glibc's malloc hand each CPU step the memory of the step before. Fresh pages would cost a quarter of its time."""

import ctypes
import mmap
import os
import platform
import resource
from functools import cache
from importlib.util import find_spec
from pathlib import Path

TRIM_THRESHOLD, MMAP_MAX, ARENA_MAX, FAST_BINS = -1, -4, -8, 1  # mallopt's options
ADVISE_HUGE_PAGES = 14  # Linux's MADV_HUGEPAGE, which some builds of Python lack
GUARD_BYTES = 2**28  # more than any gap in the heap at start-up
ALIGNING_BYTES = 112  # what glibc adds to a request, to find a multiple of 64 in it


@cache
def keep_memory() -> ctypes.CDLL | None:
    """Freed memory stays with the process, in huge pages. Returns the C library if that could be arranged."""
    # Only the main arena keeps large blocks, and threads queue for it. An accelerator's host would only lose by that.
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not (find_spec("jax_plugins") or find_spec("libtpu"))
    if platform.libc_ver()[0] != "glibc" or not on_cpu:
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.valloc.restype = ctypes.c_void_p
    libc.malloc.argtypes = libc.valloc.argtypes = libc.malloc_trim.argtypes = [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    libc.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
    for option, value in ((TRIM_THRESHOLD, -1), (MMAP_MAX, 0), (ARENA_MAX, 1), (FAST_BINS, 0)):
        libc.mallopt(option, value)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # in that queue, two threads are slower than one
    rationed = Path("/proc/sys/vm/overcommit_memory")
    if resource.getrlimit(resource.RLIMIT_AS)[0] < 0 and rationed.exists() and rationed.read_text().strip() != "2":
        # The heap grows into this range from now on. Until then it is only addresses, which cost nothing.
        size = os.sysconf("SC_PHYS_PAGES") * 3 // 4 * mmap.PAGESIZE
        if start := libc.valloc(size):
            libc.madvise(start, size, ADVISE_HUGE_PAGES)
            libc.realloc(libc.malloc(GUARD_BYTES), 1)  # a byte above it, or trimming would give the range up
            libc.free(start)
    return libc


def make_room(size: int, count: int) -> None:
    """Gives idle memory back to the system, if malloc is about to pass it over for `count` blocks of `size` bytes.

    Before glibc 2.38, an aligned block often cannot take the place of a freed one of its size (glibc bug 14581).
    A process would come to hold the activations of four steps or more.
    """
    if libc := keep_memory():
        blocks, resident = [libc.malloc(size + ALIGNING_BYTES) for _ in range(count)], ctypes.create_string_buffer(1)

        def is_fresh(block: int) -> bool:
            libc.mincore((block + size * 7 // 8) // mmap.PAGESIZE * mmap.PAGESIZE, 1, resident)
            return not resident.raw[0] & 1

        passed_over = any(map(is_fresh, filter(None, blocks)))
        for block in blocks:
            libc.free(block)
        if passed_over:
            libc.malloc_trim(0)
