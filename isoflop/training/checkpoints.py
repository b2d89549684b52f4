"""Orbax checkpoints: a folder for each of the last saved steps, and `final` with the finished model's weights."""

from functools import cached_property
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from isoflop.models.stack import Parameters
from isoflop.training.step import State

FINAL = "final"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()

    @cached_property
    def _manager(self) -> ocp.CheckpointManager:
        # Made on first use, since most fine-tuning runs end before their first checkpoint.
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        return ocp.CheckpointManager(self._folder, options=options)

    def restore(self, like: State) -> tuple[int, State]:
        """The newest step and its state, placed as `like` is; or 0 and `like` itself."""
        step = self._manager.latest_step() if self._folder.exists() else None
        if step is None:
            return 0, like
        return step, State(**self._manager.restore(step, args=ocp.args.StandardRestore(like._asdict())))

    def save(self, step: int, state: State) -> None:
        """Copies the state, and writes it in the background. A checkpoint appears whole or not at all."""
        self._manager.save(step, args=ocp.args.StandardSave(_on_host(state._asdict())))

    def save_final(self, parameters: Parameters) -> None:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(self._folder / FINAL, _on_host(parameters), force=True)

    def close(self) -> None:
        """Waits for the last write."""
        if "_manager" in vars(self):
            self._manager.close()


def read_final(folder: Path) -> Parameters:
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder.resolve() / FINAL)


def _on_host(tree: dict) -> dict:
    # NumPy arrays restore on any devices. They are copies, since the next step reuses a CPU array's memory.
    return jax.tree.map(np.array, tree)
