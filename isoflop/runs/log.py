"""metrics.jsonl, a row a line. Only its ends are read, so that the cost does not grow with the run."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from isoflop.files import bucket_files, is_remote, remove, sync, write_bytes

Row = dict[str, Any]

BLOCK_BYTES = 16384
SECONDS_BETWEEN_UPLOADS = 30


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self._path, self._unsent, self._sent_at = path, b"", -float("inf")

    def rows(self) -> list[Row]:
        with suppress(FileNotFoundError):
            return [row for line in self._path.read_bytes().split(b"\n")[:-1] if (row := _parse(line))]
        return []

    def first(self) -> Row | None:
        with suppress(FileNotFoundError), self._open() as file:
            return _parse(file.readline())
        return None

    def last(self, count: int) -> list[Row]:
        return [row for _, row in islice(self._backwards(), count)][::-1]

    def append(self, row: Mapping[str, Any]) -> None:
        line = json.dumps(row, allow_nan=False).encode() + b"\n"
        if is_remote(self._path):
            self._unsent += line
            if time.monotonic() - self._sent_at > SECONDS_BETWEEN_UPLOADS:
                self.flush()
            return
        size = self._path.stat().st_size if self._path.exists() else 0
        try:
            with self._path.open("ab") as file:
                file.write(line)
        except OSError:  # a full disk may have taken half of it
            with suppress(FileNotFoundError):
                os.truncate(self._path, size)
            raise

    def flush(self) -> None:
        """Waits until every row is stored."""
        sync(self._path)
        if not self._unsent:
            return
        if self._path.exists():
            # A bucket cannot append, but it can join objects. A repeated request finds the named generation gone.
            files, part = bucket_files(), self._path.with_name(f".{self._path.name}.part")
            before = files.info(str(self._path))
            write_bytes(part, self._unsent)
            with suppress(FileNotFoundError):
                files.merge(str(self._path), [f"{self._path}#{before['generation']}", str(part)])
            if files.size(str(self._path)) != before["size"] + len(self._unsent):
                raise OSError(f"{self._path} was changed by something else. Run the same command again.")
            remove(part)
        else:
            write_bytes(self._path, self._unsent)
        self._unsent, self._sent_at = b"", time.monotonic()

    def rewind(self, step: int) -> None:
        """Forgets the rows after `step`, which a resumed run writes again."""
        if not self._path.exists():
            return
        end = next((end for end, row in self._backwards() if row["step"] <= step), 0)
        if not is_remote(self._path):
            os.truncate(self._path, end)
        elif end < bucket_files().size(str(self._path)):
            write_bytes(self._path, self._path.read_bytes()[:end])

    def _backwards(self) -> Iterator[tuple[int, Row]]:
        """Each whole row, with the offset at which it ends."""
        with suppress(FileNotFoundError), self._open() as file:
            start, text = file.seek(0, os.SEEK_END), b""
            while start or text:
                cut = text.rfind(b"\n", 0, -1) + 1
                if not cut and start:  # the line may begin in the block before
                    size = min(start, BLOCK_BYTES)
                    start = file.seek(start - size)
                    text = file.read(size) + text
                    continue
                if row := _parse(text[cut:]) if text.endswith(b"\n") else None:
                    yield start + len(text), row
                text = text[:cut]

    def _open(self) -> Any:
        if is_remote(self._path):
            return bucket_files().open(str(self._path), block_size=2**18, cache_type="readahead")
        return self._path.open("rb")


def _parse(line: bytes) -> Row | None:
    """None for what a kill or a power cut left of a row."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "step" in row else None
