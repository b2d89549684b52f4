"""A bundle's files: a study's records in a few text files, a run a line. They are checked as they are read."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isoflop.errors import UserError
from isoflop.files import FORMAT_VERSION, is_remote, read_json, write_bytes, write_json
from isoflop.runs.folder import Record
from isoflop.settings import require
from isoflop.studies.manifest import FILE_NAME, parse_manifest

INDEX, RUNS, CURVES = "bundle.json", "runs.jsonl", "curves.jsonl"
# The files of a run. A result shows that it has ended, so an unpacking that is killed must write that one last.
RECORDS = ("config", "provenance", "result")
ENDED = ("finished", "diverged")


@dataclass(frozen=True)
class Contents:
    study: Record  # study.json
    source: Record  # the name of the study's `file`, and its `overrides`; empty if they are not known
    runs: dict[str, Record]  # by folder, those of `RECORDS` that the run has
    curves: dict[str, list[Record]]  # by folder

    def has_ended(self, folder: str) -> bool:
        return "result" in self.runs.get(folder, {})


def is_bundle(folder: Path) -> bool:
    return (folder / INDEX).is_file() and not (folder / FILE_NAME).exists()


def cells_of(study: Record) -> list[Record]:
    """Trials and every tuning candidate included."""
    return [*study.get("trials", ()), *study["cells"]]


def folders_of(*cells: Record) -> set[str]:
    return {run["folder"] for cell in cells for run in (cell, *cell["finetunes"])}


def write_bundle(folder: Path, contents: Contents) -> None:
    """Runs are only ever added, and the index goes last, so an update that is killed leaves a whole bundle."""
    tables = {name: _table(rows) for name, rows in contents.curves.items()}
    for name, records in ((CURVES, tables), (RUNS, contents.runs)):
        lines = (json.dumps({"folder": run, **records[run]}, separators=(",", ":")) + "\n" for run in sorted(records))
        write_bytes(folder / name, "".join(lines).encode())
    write_json(folder / INDEX, {"source": contents.source, "study": contents.study})


def read_bundle(folder: Path) -> Contents:
    require(is_bundle(folder), f"{folder} is not a bundle. Give the --out of `isoflop bundle`.")
    for path in () if is_remote(folder) else folder.rglob("*"):
        require(not path.is_symlink(), f"{path} is a link, which a bundle never holds. Remove it.")
    index = read_json(folder / INDEX)
    try:
        runs, tables = (_lines(folder / name) for name in (RUNS, CURVES))
        curves = {name: _rows(**table) for name, table in tables.items()}
        contents = Contents(index["study"], dict(index["source"]), runs, curves)
        _check(contents)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, FileNotFoundError) as error:
        raise UserError(f"The bundle {folder} is damaged: {error!r}. Get a whole copy of it.") from error
    return contents


def unpack_run(contents: Contents, name: str, folder: Path, write: Callable[[Path, bytes], Any] = write_bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if rows := contents.curves.get(name):
        write(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
    for part in filter(contents.runs[name].__contains__, RECORDS):
        record = {"version": FORMAT_VERSION, **contents.runs[name][part]}
        write(folder / f"{part}.json", json.dumps(record, indent=2).encode() + b"\n")


@contextmanager
def unpacked(contents: Contents) -> Iterator[Path]:
    """A temporary study's folder."""
    with tempfile.TemporaryDirectory() as scratch:
        write_json(Path(scratch, FILE_NAME), contents.study)
        for name in contents.runs:
            unpack_run(contents, name, Path(scratch, name), Path.write_bytes)
        yield Path(scratch)


@contextmanager
def as_study(folder: Path) -> Iterator[Path]:
    """A study's folder as it is, or a bundle's unpacked. So one piece of code reads both."""
    if is_bundle(folder):
        with unpacked(read_bundle(folder)) as study:
            yield study
    else:
        yield folder


def _lines(path: Path) -> dict[str, Record]:
    return {record.pop("folder"): record for record in map(json.loads, path.read_bytes().splitlines())}


def _table(rows: list[Record]) -> Record:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return {"columns": columns, "rows": [list(map(row.get, columns)) for row in rows]}


def _rows(columns: list[str], rows: list[list]) -> list[Record]:
    return [{name: value + 0 for name, value in zip(columns, row, strict=True) if value is not None} for row in rows]


def _check(contents: Contents) -> None:
    parse_manifest(contents.study)
    for name in {*contents.runs, *folders_of(*cells_of(contents.study))}:
        if {"", ".", ".."} & {*name.split("/")} or not name.isprintable():
            raise ValueError(f"the folder {name} would lie outside the study")
    for name, run in contents.runs.items():
        is_whole = "config" in run and all(isinstance(record, dict) for record in run.values())
        if result := run.get("result"):
            is_whole &= result["state"] in ENDED and isinstance(result["metrics"], dict)
        if not is_whole or result == {}:
            raise ValueError(f"{name} is not a run")
