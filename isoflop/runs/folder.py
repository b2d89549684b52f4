"""A run's folder: the files in it, and who is working on it."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isoflop.errors import Busy, UserError
from isoflop.files import as_path, new_folder, read_json, remove, require_unused, write_json
from isoflop.settings import flatten

Record = dict[str, Any]

# Longer than any row of the metrics log, so that the last row is found without reading the whole file.
TAIL_BYTES = 16384


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = as_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.tokenizer = self.path / "tokenizer"
        self.data = self.path / "data"  # the token store, when the run was given raw text
        self._metrics = self.path / "metrics.jsonl"
        self._lock = self.path / ".lock"
        self._held = False

    def config(self) -> Record | None:
        return self._read("config.json")

    def provenance(self) -> Record | None:
        return self._read("provenance.json")

    def result(self) -> Record | None:
        """What the run ended with, or None while it has not ended."""
        return self._read("result.json")

    def metrics(self) -> list[Record]:
        return [json.loads(line) for line in self._whole_lines()]

    def last_metrics(self) -> Record | None:
        lines = self._whole_lines(tail=True)
        return json.loads(lines[-1]) if lines else None

    def is_running(self) -> bool:
        if not self._lock.exists():
            return False
        with self._lock.open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)

    def require_same(self, config: Mapping[str, Any]) -> None:
        """Refuses a folder that holds anything but a run of this config."""
        stored = self.config()
        if stored is None:
            return require_unused(self.path, apart_from=self.data.name)
        before, now = flatten(stored), flatten(json.loads(json.dumps(config)))
        if changed := sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key)):
            changes = "; ".join(f"{key} was {before.get(key)} and is now {now.get(key)}" for key in changed[:3])
            raise UserError(f"{self.path} holds a run with other settings ({changes}). Choose another --out.")

    @contextmanager
    def claim(self, config: Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder for this process. The system frees the lock of a process that dies."""
        self.require_same(config)
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / "config.json", config)
        with self._lock.open("ab") as file:
            if not _try_lock(file.fileno(), fcntl.LOCK_EX):
                raise Busy(f"Another process is working on {self.path}. Wait for it, or choose another --out.")
            self._held = True
            yield

    def save_tokenizer(self, tokenizer: Any) -> None:
        """Keeps the run's tokenizer, if this process holds the claim."""
        if self._held:
            remove(self.tokenizer)
            with new_folder(self.tokenizer) as folder:
                tokenizer.save(folder)

    def write_provenance(self, provenance: Mapping[str, Any]) -> None:
        write_json(self.path / "provenance.json", provenance)

    def write_result(self, result: Mapping[str, Any]) -> None:
        write_json(self.path / "result.json", result)

    def log(self, row: Mapping[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def rewind_log(self, step: int) -> None:
        """Forgets the rows after `step`, which a resumed run writes again."""
        if self._metrics.exists():
            kept = [line for line in self._whole_lines() if json.loads(line)["step"] <= step]
            os.truncate(self._metrics, sum(len(line) + 1 for line in kept))

    def _read(self, name: str) -> Record | None:
        return read_json(self.path / name) if (self.path / name).is_file() else None

    def _whole_lines(self, tail: bool = False) -> list[bytes]:
        if not self._metrics.exists():
            return []
        with self._metrics.open("rb") as file:
            file.seek(max(0, self._metrics.stat().st_size - TAIL_BYTES) if tail else 0)
            return file.read().split(b"\n")[:-1]  # a killed run may leave half a row after the last line end


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
