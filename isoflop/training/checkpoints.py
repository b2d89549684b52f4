"""Orbax checkpoints: a folder for each of the last two saved steps, and `final` with the finished model's weights.

Every host makes the same calls, and writes or reads only its own shards. Orbax does not notice a flipped bit in an
array, so checksums are stored beside it.
"""

import logging
import re
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from isoflop.errors import UserError, lack_of_space
from isoflop.files import absolute, digest, read_json, remove, sync
from isoflop.models.stack import Parameters
from isoflop.runs.folder import Record, RunFolder
from isoflop.training import hosts
from isoflop.training.claims import on_first
from isoflop.training.step import State

logger = logging.getLogger(__name__)

FINAL = "final"
STATE, NOTES = "default", "notes.json"  # in a step's folder
# Failures to read that say nothing about the checkpoint.
NOT_DAMAGE = re.compile(
    "RESOURCE_EXHAUSTED|MemoryError|PERMISSION_DENIED|PermissionError|Forbidden|UNAUTHENTICATED|UNAVAILABLE"
    "|DEADLINE_EXCEEDED|Timeout|Connection|HttpError"
)

# Each of Orbax's threads would print a traceback of a full disk, which is then raised and explained once.
logging.getLogger("absl").addFilter(
    lambda record: not lack_of_space(record.exc_info[1] if record.exc_info else sys.exception())
)


class Checkpoints:
    def __init__(self, run: RunFolder) -> None:
        self._run, self._folder = run, absolute(run.checkpoints)
        self._kept: list[int] = []

    def restore(self, steps: list[int], like: State) -> tuple[int, State, Record] | None:
        """The first of `steps` that is whole, with its state, sharded as `like` is, and what was noted with it."""
        restored, failed = None, []
        for step in steps:
            if restored := self._read(step, like):
                self._kept = [step]
                break
            failed.append(step)
        if len(failed) > 1 and not restored:
            raise UserError(f"No checkpoint in {self._folder} can be read. Remove that folder to start the run again.")
        for step in failed:
            instead = f"the one of step {restored[0]:,}" if restored else "the start"
            logger.warning(
                f"The checkpoint {self._folder / str(step)} is damaged or unfinished. Going back to {instead}."
            )
            on_first(lambda step=step: remove(self._folder / str(step)))  # type: ignore[misc]
        return restored

    def save(self, step: int, state: State, notes: Record) -> None:
        """Takes the state off the devices, and writes it in the background."""
        self.wait()
        notes = {**notes, "checksums": jax.device_get(_device_checksums(state)).tolist()}
        on_first(lambda: self._run.write(f"checkpoints/{step}/{NOTES}", {**notes, "digest": digest(notes)}))
        self._kept = [*self._kept[-1:], step]
        if jax.default_backend() == "cpu":  # there the writer reads the very memory that the next step reuses
            state = _copy(state)
        self._writer.save(self._folder / str(step) / STATE, args=ocp.args.StandardSave(state._asdict()))

    def save_final(self, parameters: Parameters) -> None:
        self.wait()
        on_first(lambda: list(map(remove, self._folder.glob(f"{FINAL}*"))))  # what a kill left of an earlier try
        self._writer.save(self._folder / FINAL, args=ocp.args.StandardSave(parameters))
        self.wait()
        checksums = jax.device_get(_device_checksums(parameters)).tolist()
        on_first(lambda: self._run.write(f"checkpoints/{FINAL}/{NOTES}", {"checksums": checksums}))
        on_first(lambda: sync(self._folder / FINAL))

    def check(self) -> None:
        """Raises what has gone wrong in the background."""
        if "_writer" in vars(self):
            self._writer.check_for_errors()

    def wait(self) -> None:
        if "_writer" in vars(self):
            self._writer.wait_until_finished()

    def close(self) -> None:
        if "_writer" in vars(self):
            self._writer.close()

    @cached_property
    def _writer(self) -> ocp.AsyncCheckpointer:
        # Made on first use, since most fine-tuning runs end before their first checkpoint.
        options = ocp.options.AsyncOptions(
            post_finalization_callback=self._drop_older, create_directories_asynchronously=False
        )
        return ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler(), async_options=options)

    def _drop_older(self) -> None:
        self._run.lease.confirm()
        self._run.drop_steps(apart_from=self._kept)

    def _read(self, step: int, like: State) -> tuple[int, State, Record] | None:
        folder, whole, failure = self._folder / str(step), False, None
        try:
            notes = {}
            if not (folder / "_CHECKPOINT_METADATA").exists():  # which marks one of release 0.1.0, with no notes
                notes = read_json(folder / NOTES)
                if notes.pop("digest") != digest(notes):
                    raise ValueError(NOTES)
            # The handler waits for no other host, so one that fails here leaves none hanging.
            arguments = ocp.args.StandardRestore(like._asdict())
            state = State(**ocp.StandardCheckpointHandler().restore(epath.Path(folder / STATE), args=arguments))
            whole = True
        except Exception as error:
            failure = error if NOT_DAMAGE.search(f"{error!r} {error.__cause__!r}".replace(str(folder), "")) else None
        damaged, hindered = hosts.anyone(not whole, failure is not None)
        if hindered:
            raise UserError(f"{folder} could not be read, and was left as it is: {failure or 'another host failed'}")
        if damaged or (notes and notes.pop("checksums") != jax.device_get(_device_checksums(state)).tolist()):
            return None
        return step, state, notes


def read_final(folder: Path) -> Parameters:
    """NumPy arrays, whatever the devices and hosts that saved them."""
    path, handler = epath.Path(absolute(folder) / FINAL), ocp.PyTreeCheckpointHandler()
    damaged = UserError(f"The weights in {path} are damaged. Restore them from a copy, or train the run again.")
    try:
        arguments = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), handler.metadata(path).tree)
        parameters = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=arguments))
    except Exception as error:
        raise error if NOT_DAMAGE.search(repr(error).replace(str(path), "")) else damaged from error
    if (path / NOTES).exists() and read_json(path / NOTES)["checksums"] != np.array(_checksums(parameters)).tolist():
        raise damaged
    return parameters


def _checksums(tree: Any) -> list:
    """The sum of each array's bit patterns, which no sharding or order of addition changes."""
    return [leaf.view(f"uint{8 * leaf.dtype.itemsize}").sum(dtype="uint32") for leaf in jax.tree.leaves(tree)]


_device_checksums = jax.jit(lambda tree: jnp.stack(_checksums(tree)))
_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
