"""What only the first host does to a run's files, and how the others learn of it."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from isoflop.errors import Busy, UserError
from isoflop.runs.folder import Record, RunFolder
from isoflop.training import hosts


@contextmanager
def claimed(run: RunFolder, record: Mapping[str, Any]) -> Iterator[Record | None]:
    """Yields the run's result, or None if it has still to be trained. Every host enters, and the first one claims."""
    with ExitStack() as stack:
        on_first(lambda: stack.enter_context(run.claim(record)))
        yield on_first(run.result)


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
