"""Stored files, on a disk or on gs://: written whole or not at all, versioned, and identified by hash."""

import errno
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from isoflop.errors import Busy, UserError

FORMAT_VERSION = 1
HALF_WRITTEN = re.compile(r"\.\w+\.json\.[0-9a-f]+")  # what a process killed in `write_json` leaves
LOCK = ".lock"
# A bucket cannot rename a folder, so one that is being uploaded holds this file.
UPLOADING = ".uploading"
PREPARING = ".preparing"


def as_path(path: str | os.PathLike) -> Path:
    """A `pathlib.Path`, or for gs:// an `epath.Path`, which has most of its methods."""
    bucket = re.match(r"gs:/+(.*)", os.fspath(path))  # `pathlib` makes one slash of the two
    if bucket is None:
        return Path(path)
    if not find_spec("gcsfs"):
        raise UserError(f"{path} needs the package gcsfs. Install it with: pip install 'isoflop[gcs]'")
    import fsspec.config
    from etils import epath

    # Other processes write there too, and gcsfs would remember a folder's listing for ever.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return cast(Path, epath.Path(f"gs://{bucket[1]}"))


def is_remote(path: str | os.PathLike) -> bool:
    return os.fspath(path).startswith("gs:/")


def absolute(path: str | os.PathLike) -> Path:
    return as_path(path) if is_remote(path) else Path(path).resolve()


def bucket_files() -> Any:
    """The fsspec file system behind gs://, for what paths cannot do."""
    import fsspec

    return fsspec.filesystem("gcs")


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "isoflop"


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_bytes(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part, even after a power cut."""
    if is_remote(path):
        return bucket_files().pipe_file(str(as_path(path)), content)
    partial = _scratch(path)
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    """Writes a record with the format's version, whole or not at all."""
    write_bytes(path, json.dumps({"version": FORMAT_VERSION, **record}, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Reads what `write_json` wrote, less the version."""
    try:
        record = json.loads(path.read_bytes())
        version = record.pop("version")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or isoflop did not write it.") from error
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, and this isoflop reads {FORMAT_VERSION}. Upgrade it.")
    return record


def sync(path: Path) -> None:
    """Waits until a file, or every file in a folder, is on the disk."""
    if not is_remote(path):
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            for name in bucket_files().find(str(path)):  # `rm` would read the path as a pattern
                if f"gs://{name}/".startswith(f"{path}/"):
                    bucket_files().rm_file(name)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def is_whole(folder: Path) -> bool:
    """Whether `new_folder` has finished making `folder`."""
    return folder.exists() and not (folder / UPLOADING).exists()


def require_unused(folder: Path, apart_from: str | None = None) -> None:
    """A folder that may hold `apart_from` is one that is worked in, so it may also hold a lock and scratch files."""

    def is_own(path: Path) -> bool:
        is_scratch = path.name.partition("-")[0] == LOCK or HALF_WRITTEN.fullmatch(path.name)
        return apart_from is not None and (path.name == apart_from or bool(is_scratch))

    folder = as_path(folder)
    if is_whole(folder) and not (folder.is_dir() and all(map(is_own, folder.iterdir()))):
        raise UserError(f"{folder} already holds other files, which were left as they are. Choose another --out.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a local scratch folder that becomes `folder` only if the block succeeds. Never overwrites."""
    require_unused(folder)
    folder = absolute(folder)
    with _workshop(user_cache() / "upload" if is_remote(folder) else folder) as partial:
        yield partial
        if is_remote(folder):
            return _upload(partial, folder)
        sync(partial)
        try:
            partial.replace(folder)
        except OSError:
            if not folder.is_dir() or _digests(folder) != _digests(partial):  # or another process made the same
                require_unused(folder)
                raise


def local_copy(folder: str | os.PathLike, key: str | None = None) -> Path:
    """A local folder as it is. One on gs:// is downloaded once, to a cache named by `key` or by its files' hashes."""
    folder = as_path(folder)
    if not is_remote(folder):
        return folder
    files = _uploaded(folder)
    if not files or UPLOADING in files:
        raise UserError(f"{folder} does not exist, or its upload has not finished.")
    copy = user_cache() / "downloads" / digest(key or files)[:32]
    if not copy.exists():
        with suppress(UserError), new_folder(copy) as partial:  # refused if another process has just made it
            for name in files:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                bucket_files().get_file(str(folder / name), str(partial / name))
    return copy


@contextmanager
def undone_on_mistake(cache: Path) -> Iterator[None]:
    """If the block finds a user's mistake, removes the folders that it made in `cache` and on the way there.

    Nothing is removed if another process may need it. Each keeps a mark in `cache` meanwhile, and one that
    succeeds takes all the marks away, so a process that finds just its own has been alone.
    """
    cache = as_path(cache)

    def present(pattern: str) -> set[Path]:
        with suppress(FileNotFoundError):  # another process may be removing the empty folder
            return set(cache.glob(pattern))
        return set()

    before, own = present("*"), cache / f"{PREPARING}-{secrets.token_hex(4)}"
    absent = [] if is_remote(cache) else [folder for folder in (cache, *cache.parents) if not folder.exists()]
    with suppress(OSError):  # a finished run may be read-only
        for folder in absent[:1]:
            folder.mkdir(parents=True, exist_ok=True)
        own.write_bytes(b"")
    marks, emptied = {own}, absent[:1]
    try:
        yield
        marks = present(f"{PREPARING}-*")
    except Busy:  # the other process is using them
        raise
    except UserError:
        if present(f"{PREPARING}-*") == {own}:
            for folder in present("[!.]*") - before:
                remove(folder)
        emptied = absent
        raise
    finally:
        with suppress(OSError):
            for mark in marks:
                remove(mark)
            for folder in emptied:
                folder.rmdir()


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool | None:
    """Whether the lock was free, or None on a file system that has no locks."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return None
    return True


@contextmanager
def _workshop(folder: Path) -> Iterator[Path]:
    """An empty folder near `folder`. Its lock tells it from those of killed processes, which are removed."""
    for lock in folder.parent.glob(f".*.{8 * '[0-9a-f]'}/{LOCK}"):
        with suppress(OSError), lock.open("ab") as file:
            if (lock.parent / "partial").is_dir() and try_lock(file.fileno()):
                remove(lock.parent.rename(_scratch(folder)))  # renamed first, so that no part of it is ever published
    workshop = _scratch(folder)
    workshop.mkdir(parents=True)
    try:
        with (workshop / LOCK).open("ab") as file:
            try_lock(file.fileno())
            (workshop / "partial").mkdir()
            yield workshop / "partial"
    finally:
        remove(workshop)


def _upload(partial: Path, folder: Path) -> None:
    names = [str(file.relative_to(partial)) for file in partial.rglob("*") if file.is_file()]
    write_bytes(folder / UPLOADING, b"")
    for name in _uploaded(folder).keys() - {UPLOADING, *names}:  # from an upload that was killed
        remove(folder / name)
    for name in sorted(names, key=lambda name: (name == "manifest.json", name.endswith(".json"))):
        bucket_files().put_file(str(partial / name), str(folder / name))
    remove(folder / UPLOADING)


def _uploaded(folder: Path) -> dict[str, list]:
    """The size and checksums of each file in a folder on gs://."""
    prefix = str(folder).removeprefix("gs://") + "/"
    found = bucket_files().find(str(folder), detail=True)
    return {
        name.removeprefix(prefix): [info["size"], info.get("md5Hash"), info.get("crc32c")]
        for name, info in found.items()
        if name.startswith(prefix) and not name.endswith("/") and ".." not in name.split("/") and "//" not in name
    }


def _digests(folder: Path) -> dict[Path, str]:
    return {file.relative_to(folder): file_digest(file) for file in folder.rglob("*") if file.is_file()}


def _scratch(path: Path) -> Path:
    # Not the process id, which repeats in containers and across a cluster's nodes.
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}")
