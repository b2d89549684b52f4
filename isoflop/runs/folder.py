"""A run's folder: the files in it, and who is working on it."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isoflop.errors import UserError
from isoflop.files import HALF_WRITTEN, as_path, new_folder, read_json, remove, require_unused, write_json
from isoflop.runs.lease import Lease
from isoflop.runs.log import MetricsLog
from isoflop.settings import flatten

Record = dict[str, Any]

WITHHELD = "<withheld>"  # stands for a private setting in a run that came from a bundle


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = as_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.tokenizer = self.path / "tokenizer"
        self.data = self.path / "data"  # the token store, when the run was given raw text
        self.log = MetricsLog(self.path / "metrics.jsonl")
        self.lease = Lease(self.path)
        self._held = False

    def config(self) -> Record | None:
        return self._read("config.json")

    def provenance(self) -> Record | None:
        return self._read("provenance.json")

    def result(self) -> Record | None:
        """What the run ended with, or None while it has not ended."""
        return self._read("result.json")

    def metrics(self) -> list[Record]:
        return self.log.rows()

    def last_metrics(self) -> Record | None:
        return next(iter(self.log.last(1)), None)

    def is_running(self) -> bool:
        return self.lease.is_taken()

    def require_same(self, config: Mapping[str, Any]) -> None:
        """Refuses a folder that holds anything but a run of this config."""
        if (stored := self.config()) is None:
            try:
                return require_unused(self.path, apart_from=self.data.name)
            except UserError:
                if (stored := self.config()) is None:  # or else another launch has just written it
                    raise
        before, now = flatten(stored), flatten(json.loads(json.dumps(config)))
        differing = (key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
        if changed := sorted(key for key in differing if WITHHELD not in str(before.get(key))):
            changes = "; ".join(f"{key} was {before.get(key)} and is now {now.get(key)}" for key in changed[:3])
            raise UserError(f"{self.path} holds a run with other settings ({changes}). Choose another --out.")

    @contextmanager
    def claim(self, config: Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder for this process, or raises `Busy`. The claim of a process that has died does not count."""
        self.require_same(config)
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lease.held():
            self.require_same(config)  # a launch with other settings may have come first
            if self.config() is None:
                write_json(self.path / "config.json", config)
            for path in self.path.iterdir():
                if HALF_WRITTEN.fullmatch(path.name):
                    remove(path)
            self._held = True
            try:
                yield
            finally:
                self._held = False

    def save_tokenizer(self, tokenizer: Any) -> None:
        """Every host may call this. Only the one that holds the claim writes."""
        if self._held:
            remove(self.tokenizer)
            with new_folder(self.tokenizer) as folder:
                tokenizer.save(folder)

    def write(self, name: str, record: Mapping[str, Any]) -> None:
        self.lease.confirm()
        self.log.flush()  # a checkpoint or a result vouches for the rows before it
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        write_json(self.path / name, record)

    def saved_steps(self) -> list[int]:
        """The steps whose checkpoints were at least begun, newest first."""
        with suppress(FileNotFoundError):
            return sorted(int(path.name) for path in self.checkpoints.iterdir() if path.name.isdecimal())[::-1]
        return []

    def drop_steps(self, apart_from: Collection[int] = ()) -> None:
        with suppress(FileNotFoundError):
            for path in list(self.checkpoints.iterdir()):
                if path.name[0].isdecimal() and path.name not in map(str, apart_from):
                    remove(path)

    def _read(self, name: str) -> Record | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return read_json(self.path / name)
        return None
