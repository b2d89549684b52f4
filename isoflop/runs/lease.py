"""Who works on a run. One machine's processes are kept apart by a lock, and machines by a lease that is renewed.

Leases are the files `.lock-1`, `.lock-2`, ..., of which the highest counts. Taking one over means creating the next,
which only one process can do. That works on gs://, and on network disks whose locks are missing or stay in one machine.
"""

import fcntl
import logging
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from isoflop.errors import Busy
from isoflop.files import LOCK, bucket_files, digest, is_remote, remove, try_lock

logger = logging.getLogger(__name__)

RENEWAL_SECONDS, EXPIRY_SECONDS = 5.0, 60.0


class Lease:
    def __init__(self, folder: Path) -> None:
        self._folder, self._remote = folder, is_remote(folder)
        self._number, self._renewed = 0, 0.0

    def is_taken(self) -> bool:
        """Whether a process holds the run, or did so recently that it may be alive."""
        free = None
        if not self._remote:
            with suppress(FileNotFoundError), (self._folder / LOCK).open("rb") as file:
                free = try_lock(file.fileno(), fcntl.LOCK_SH)
        return free is False or self._sign_of_life(max(self._numbers(), default=0), bool(free)) is not None

    @contextmanager
    def held(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._take(locked=not self._remote and self._lock(stack))
            stack.callback(self._release)
            ended = threading.Event()
            renewing = threading.Thread(target=self._keep_renewing, args=(ended,), daemon=True)
            renewing.start()
            stack.callback(renewing.join)
            stack.callback(ended.set)
            yield

    def confirm(self) -> None:
        """Called before a write, since a process that was suspended or cut off may have lost the run meanwhile."""
        if self._number and time.time() - self._renewed > EXPIRY_SECONDS / 2:
            self._renew()

    def _lock(self, stack: ExitStack) -> bool:
        file = stack.enter_context((self._folder / LOCK).open("ab"))
        for _ in range(5):  # `is_taken` holds the lock for a moment
            if (locked := try_lock(file.fileno())) is not False:
                return bool(locked)
            time.sleep(0.05)
        raise self._busy()

    def _take(self, locked: bool) -> None:
        earlier = self._numbers()
        newest = max(earlier, default=0)
        if first := self._sign_of_life(newest, locked):
            logger.info(f"{self._folder} was in use a moment ago. Waiting to see whether it still is.")
            while latest := self._sign_of_life(newest, locked):
                if latest != first:
                    raise self._busy()
                time.sleep(RENEWAL_SECONDS / 5)
        path = self._path(newest + 1)
        try:
            if self._remote:
                bucket_files().pipe_file(str(path), _machine(), mode="create")
            else:
                with path.open("xb") as file:
                    file.write(_machine())
        except FileExistsError:
            raise self._busy() from None
        except OSError:
            if not self._remote:  # a full disk may have left it empty
                remove(path)
            raise
        self._number, self._renewed = newest + 1, time.time()
        if not {*self._numbers()} <= {*earlier, self._number}:  # another came between the look and the taking
            self._release()
            raise self._busy()
        for number in earlier:
            remove(self._path(number))

    def _keep_renewing(self, ended: threading.Event) -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with suppress(Exception):  # a lasting failure is raised by `confirm`
                self._renew()

    def _renew(self) -> None:
        now, path = time.time(), self._path(self._number)
        if max(self._numbers(), default=0) != self._number:
            self._renewed = 0.0
            raise Busy(f"Another process has taken over {self._folder}, as this one gave no sign of life for too long.")
        if self._remote:
            path.write_bytes(_machine())
        else:
            os.utime(path)
        self._renewed = now

    def _release(self) -> None:
        remove(self._path(self._number))
        self._number = 0

    def _sign_of_life(self, number: int, locked: bool) -> float | None:
        """When a lease was last renewed, unless it is gone, has expired, or the lock shows its holder to be dead."""
        path = self._path(number)
        with suppress(FileNotFoundError):
            if number and not (locked and path.read_bytes() == _machine()):
                renewed = bucket_files().modified(str(path)).timestamp() if self._remote else path.stat().st_mtime
                return renewed if time.time() - renewed < EXPIRY_SECONDS else None
        return None

    def _numbers(self) -> list[int]:
        with suppress(FileNotFoundError, NotADirectoryError):
            names = [path.name.partition("-") for path in self._folder.iterdir()]
            return [int(number) for name, _, number in names if name == LOCK and number.isdecimal()]
        return []

    def _path(self, number: int) -> Path:
        return self._folder / f"{LOCK}-{number}"

    def _busy(self) -> Busy:
        return Busy(f"Another process is working on {self._folder}. Wait for it, or choose another --out.")


@cache
def _machine() -> bytes:
    """The same for processes that see each other's locks. A hash, so that it names no host."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return digest(boot.read_text() if boot.exists() else platform.node()).encode()
