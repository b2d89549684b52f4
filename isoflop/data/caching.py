"""Results that many processes want at once, any of which may be killed: made once, and kept."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from isoflop.errors import UserError
from isoflop.files import (
    absolute,
    bucket_files,
    digest,
    is_remote,
    new_folder,
    read_json,
    try_lock,
    user_cache,
    write_json,
)

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

SECONDS_BETWEEN_TRIES = 0.2


def make_once(folder: Path, last_files: Sequence[str], write: Callable[[Path], object]) -> None:
    """Has `write` fill a new `folder`, unless it is there, as `last_files` show: no other is uploaded after them.

    Processes that share a disk wait for the first. Others repeat its work, so `write` must always give the same files.
    """

    def is_made() -> bool:
        return all((folder / name).is_file() for name in last_files)

    if is_made():
        return
    with _turn(folder):
        try:
            if not is_made():
                with new_folder(folder) as partial:
                    write(partial)
        except UserError:  # as when another machine has just filled the folder
            if not is_made():
                raise


def download(folder: Path, names: Iterable[str], copy: Path) -> None:
    """Copies files from gs://, even while another machine uploads the same ones again."""
    for name in names:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        bucket_files().get_file(str(folder / name), str(copy / name))


def remembered(key: object, compute: Callable[[], Value]) -> Value:
    """A JSON value that `key` decides for good, from the user's cache if any process has computed it."""
    path = user_cache() / "remembered" / f"{digest(key)}.json"
    with suppress(OSError, UserError):
        return read_json(path)["value"]
    value = compute()
    with suppress(OSError):  # compute nodes may not write there
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"value": value})
    return value


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Waits until no other process is making `folder`. That only saves work: the result is safe without it."""
    folder = absolute(folder)
    lock = (user_cache() if is_remote(folder) else folder.parent) / f".turn.{digest(str(folder))[:8]}"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("ab") as file:
        if try_lock(file.fileno()) is False:
            logger.info(f"Waiting for the process that is making {folder}")
            while try_lock(file.fileno()) is False:
                time.sleep(SECONDS_BETWEEN_TRIES)
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
