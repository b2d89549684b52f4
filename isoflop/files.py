"""Stored files: written whole or not at all, versioned, and identified by hash."""

import hashlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from isoflop.errors import UserError

FORMAT_VERSION = 1
HALF_WRITTEN = re.compile(r"\.\w+\.json\.[0-9a-f]+")  # what a process killed in `write_json` leaves


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    """Writes a record with the format's version. A reader sees the old file or the new one, never a part."""
    partial = _scratch(path)
    partial.write_text(json.dumps({"version": FORMAT_VERSION, **record}, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    """Reads what `write_json` wrote, less the version."""
    try:
        record = json.loads(path.read_bytes())
        version = record.pop("version")
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or isoflop did not write it.") from error
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, and this isoflop reads {FORMAT_VERSION}. Upgrade it.")
    return record


def require_unused(folder: Path, apart_from: str | None = None) -> None:
    """A folder that may hold `apart_from` is one that is worked in, so it may also hold a half-written record."""

    def is_own(path: Path) -> bool:
        return apart_from is not None and (path.name == apart_from or bool(HALF_WRITTEN.fullmatch(path.name)))

    if folder.exists() and not (folder.is_dir() and all(map(is_own, folder.iterdir()))):
        raise UserError(f"{folder} already holds other files, which were left as they are. Choose another --out.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder that becomes `folder` only if the block succeeds. Never overwrites."""
    require_unused(folder)
    folder = folder.resolve()
    partial = _scratch(folder)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def undone_on_mistake(cache: Path) -> Iterator[None]:
    """If the block finds a user's mistake, removes the folders that it made in `cache` and on the way there."""
    before = set(cache.glob("*"))
    absent = [folder for folder in (cache, *cache.parents) if not folder.exists()]
    try:
        yield
    except UserError:
        for folder in set(cache.glob("[!.]*")) - before:
            shutil.rmtree(folder, ignore_errors=True)
        for folder in absent:
            with suppress(OSError):
                folder.rmdir()
        raise


def _scratch(path: Path) -> Path:
    # Not the process id, which repeats in containers and across a cluster's nodes.
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}")
