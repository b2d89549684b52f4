"""Several processes that train one run together. With one process, every call here is free."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_first() -> bool:
    """Whether this is the process that writes the run's files."""
    return jax.process_index() == 0


def anyone(*flags: bool) -> list[bool]:
    """For each flag, whether any process has it set. Every process must call this, and it waits for them all."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(0).tolist()


def wait_for_all() -> None:
    anyone(False)


def gathered(tree: Any) -> Any:
    """The whole of each array as NumPy, however it is sharded. Every process must call this."""
    return jax.device_get(tree) if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)
