"""What only the first host does to a run's files, and how the others learn of it."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from isoflop.errors import Busy, UserError, explaining_a_full_disk
from isoflop.files import digest
from isoflop.runs.folder import Record, RunFolder
from isoflop.settings import require
from isoflop.training import hosts

VISIBLE_SECONDS = 70  # a network disk may remember for a minute that a file was missing


@contextmanager
def claimed(run: RunFolder, record: Mapping[str, Any]) -> Iterator[Record | None]:
    """Yields the run's result, or None if it has still to be trained. Every host enters, and the first one claims."""
    own = digest(record)
    [differ] = hosts.anyone(on_first(lambda: own) != own)
    require(not differ, "The hosts differ in their settings or data. Give all of them the same.")
    with ExitStack() as stack:

        def claim() -> Record | None:
            run.require_same(record)
            if not run.result():  # a finished run is only read, so any number of launches can skip it at once
                stack.enter_context(run.claim(record))
            elif "legs" in (run.provenance() or {}):
                run.drop_steps()  # its process may have been killed just after writing the result
            return run.result()

        with explaining_a_full_disk(run.path):
            result = on_first(claim)
        require(
            not hosts.anyone(not _is_visible(run))[0],
            f"Not every host sees {run.path}. Give an --out on a shared disk or on gs://.",
        )
        yield result


def _is_visible(run: RunFolder) -> bool:
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not hosts.is_first() and run.config() is None:
        if time.monotonic() > deadline:
            return False
        time.sleep(1)
    return True


def on_first(call: Callable[[], Any]) -> Any:
    """Calls on the first host only. Every host gets the JSON value that it returns, or the refusal that it raises."""
    if jax.process_count() == 1:
        return call()
    try:
        outcome = {"value": call()} if hosts.is_first() else {}
    except (UserError, OSError) as error:
        outcome = {"refusal": str(error), "busy": isinstance(error, Busy)}
    sent = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    size = int(broadcast_one_to_all(np.int32(len(sent))))
    outcome = json.loads(broadcast_one_to_all(np.resize(sent, size)).astype(np.uint8).tobytes())
    if "refusal" in outcome:
        raise (Busy if outcome["busy"] else UserError)(outcome["refusal"])
    return outcome["value"]
