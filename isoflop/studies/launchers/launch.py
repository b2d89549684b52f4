"""A launch: a study as it was when it was started, in a folder from which its jobs read it. Imports no JAX."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult

from isoflop.errors import UserError
from isoflop.files import absolute, as_path, is_remote, read_json, remove, require_unused, write_json
from isoflop.settings import require
from isoflop.studies.manifest import FILE_NAME, Manifest, read_manifest, write_manifest

LAUNCHES, RECORD, MISTAKE = "launches", "launch.json", "mistake.txt"
PREPARE, REPORT = "prepare", "report"  # the first stage and the last, which need no accelerator
# A study that loops over a set must give its jobs the same numbers in every process.
ENVIRONMENT = {"PYTHONHASHSEED": "0"}
ON_CPU = {"JAX_PLATFORMS": "cpu"}


@dataclass(frozen=True)
class Jobs:
    """Those jobs of a stage that a launch runs."""

    stage: str
    indices: list[int]
    distributed: bool  # whether several hosts can share one job
    paired: bool  # whether job I needs, of the stage before, only job I


@dataclass(frozen=True)
class Launch:
    study: str  # as the user named it
    out: str
    directory: str  # from which relative paths are read
    overrides: dict[str, Any]
    corpus: Any
    tasks: Any
    shard: list[int] | None
    fingerprint: str = ""  # of what the study file gave at launch
    stages: list[Jobs] = field(default_factory=list)
    devices: int = 1  # that the settings count on, and so that the stages on a CPU simulate when they check them
    source: dict[str, Any] | None = None  # for the study's source.json

    @property
    def on_cpu(self) -> dict[str, str]:
        return ON_CPU | {"JAX_NUM_CPU_DEVICES": str(self.devices)}

    @property
    def name(self) -> str:
        return Path(self.study).stem

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Launch":
        launch = cls(**(record := read_json(folder / RECORD)))
        return replace(launch, stages=[Jobs(**jobs) for jobs in record["stages"]])


@dataclass(frozen=True)
class Draft:
    """A checked launch that has written nothing yet."""

    launch: Launch
    folder: Path  # where it will be
    scratch: Path  # where it is

    def keep(self) -> None:
        out = as_path(self.launch.out)
        if not (out / FILE_NAME).exists():  # marks the folder as a study's until the first job lists its runs
            write_manifest(out, Manifest(self.launch.name, "matmul", (), ()))
        (self.folder / "logs").mkdir(parents=True)
        for path in filter(Path.is_file, self.scratch.rglob("*")):
            copy = self.folder / path.relative_to(self.scratch)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)  # not `copytree`, which would make the folder as private as a temporary one

    def discard(self) -> None:
        """Undoes `keep`."""
        out = as_path(self.launch.out)
        remove(self.folder)
        with suppress(OSError):
            self.folder.parent.rmdir()
        if out.is_dir() and [path.name for path in out.iterdir()] == [FILE_NAME] and not read_manifest(out).cells:
            remove(out)


@dataclass(frozen=True)
class Submission:
    """What a launch started or, in a dry run, would start. Print it with a rich console."""

    folder: Path
    text: str
    scripts: dict[str, str] = field(default_factory=dict)  # by stage
    jobs: dict[str, str] = field(default_factory=dict)  # Slurm's ids, by stage

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        console.file.write(self.text + "\n")  # rich would wrap or crop a script's lines
        return ()


def command(module: str, folder: Path) -> list[str]:
    # -P keeps the working directory, where the study's originals may lie, off the import path.
    return [sys.executable, "-P", "-m", f"{__package__}.{module}", str(folder)]


@contextmanager
def drafted(
    study: str | Path,
    out: str | Path,
    overrides: Mapping[str, Any],
    corpus: Any,
    tasks: Any,
    shard: tuple[int, int] | None,
    logs: str | Path | None,
    source: dict[str, Any] | None = None,
) -> Iterator[Draft]:
    """Copies and checks a study. That is done in another process, since a study file may start JAX."""
    for key in ("distributed", "hosts", "host"):
        require(key not in overrides, f"A launcher places the processes itself. Leave out {key}=, or --launcher.")
    require(shard is None or 0 <= shard[0] < shard[1], f"A shard is (I, N) with I from 0 to N - 1, not {shard}.")
    out = absolute(out)
    if not (out / FILE_NAME).exists():
        require_unused(out, apart_from="data")
    home = absolute(logs or (LAUNCHES if is_remote(out) else out / LAUNCHES))
    require(not is_remote(home), f"Scripts and logs need a folder on a disk, not {home}. Choose another --logs.")
    asked = map(as_json, (overrides, corpus, tasks, shard))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        replace(Launch(str(study), str(out), str(Path.cwd()), *asked), source=source).write(scratch)
        environment = os.environ | ENVIRONMENT | ON_CPU
        status = subprocess.run(command("snapshot", scratch), env=environment, stdout=2, check=False).returncode
        if (scratch / MISTAKE).exists():
            raise UserError((scratch / MISTAKE).read_text())
        require(status == 0, f"Checking {study} ended with status {status}, so nothing was started.")
        yield Draft(Launch.read(scratch), home / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}", scratch)


def as_json(value: Any) -> Any:
    """Settings or paths as a JSON value."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {as_json(key): as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(as_json, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    is_plain = isinstance(value, str | int | float | None)
    require(is_plain, f"A launcher cannot hand {value!r} to its jobs. Put it in the study file.")
    return value
