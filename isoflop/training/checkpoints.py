"""Orbax checkpoints, one folder a step. Parameters are an item of their own, so they load without the optimiser."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from isoflop.models.stack import Parameters
from isoflop.training.step import State


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def restore(self, like: State) -> tuple[int, State]:
        """The newest step and its state, placed as `like` is; or 0 and `like` itself."""
        step = self._manager.latest_step()
        if step is None:
            return 0, like
        items = {name: ocp.args.StandardRestore(part) for name, part in like._asdict().items()}
        return step, State(**self._manager.restore(step, args=ocp.args.Composite(**items)))

    def save(self, step: int, state: State) -> None:
        """Copies the state, and writes it in the background. A checkpoint appears whole or not at all."""
        # A CPU array's NumPy view shares its memory, which the next step reuses.
        copy = jax.tree.map(np.array, state)
        items = {name: ocp.args.StandardSave(part) for name, part in copy._asdict().items()}
        self._manager.save(step, args=ocp.args.Composite(**items))

    def close(self) -> None:
        """Waits for the last write."""
        self._manager.close()


def read_parameters(folder: Path, step: int) -> Parameters:
    return ocp.StandardCheckpointer().restore(folder.resolve() / str(step) / "parameters")
