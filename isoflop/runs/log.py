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
            _append_in_bucket(self._path, self._unsent)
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


def _append_in_bucket(path: Path, content: bytes) -> None:
    """A bucket cannot append, but it can join objects. The precondition stops a repeated request from joining twice."""
    files, part = bucket_files(), path.with_name(f".{path.name}.part")
    before = files.info(str(path))
    write_bytes(part, content)
    bucket, name, _ = files.split_path(str(path))
    sources = [{"name": name}, {"name": files.split_path(str(part))[1]}]
    request = {"sourceObjects": sources, "destination": {"name": name}}
    with suppress(FileExistsError):
        files.call("POST", "b/{}/o/{}/compose", bucket, name, json=request, ifGenerationMatch=before["generation"])
    if files.size(str(path)) != before["size"] + len(content):
        raise OSError(f"{path} was changed by something else. Run the same command again.")
    remove(part)


def _parse(line: bytes) -> Row | None:
    """None for what a kill or a power cut left of a row."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "step" in row else None
