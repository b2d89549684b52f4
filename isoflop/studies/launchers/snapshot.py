"""Copies a study's files into a launch's folder, checks the study, and reads it back. Runs as a program at launch."""

import ast
import dataclasses
import logging
import math
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from itertools import product
from pathlib import Path
from typing import Any

from isoflop.errors import UserError
from isoflop.files import as_path, digest
from isoflop.settings import keys, require, to_record
from isoflop.studies.budgets import Budgets
from isoflop.studies.definition import SHIPPED, read_study
from isoflop.studies.design import Design, design
from isoflop.studies.launchers.launch import MISTAKE, Jobs, Launch, as_json
from isoflop.studies.running import DATA, shard_jobs, stages
from isoflop.studies.work import Inputs
from isoflop.training.devices import Execution

# The folders of a user's study file, of the modules beside it, and of shipped studies.
OWN, MODULES, EXPERIMENTS = "study", "modules", "experiments"
CURE = "Write what it reads from other files, the clock or the environment into the study file, or pass it as key=value"


@dataclasses.dataclass(frozen=True)
class _Copies:
    """Finds the copied modules first, even for a study that puts their originals' folder on the import path."""

    folder: Path

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self.folder)]) if path is None else None


@cache
def read(folder: Path, together: bool = False) -> Design:
    """The study as it was at launch. `together` lets this process join the other tasks of its `srun`."""
    launch = Launch.read(folder)
    os.chdir(launch.directory)
    sys.meta_path.insert(0, _Copies(folder / MODULES))
    sys.path.insert(0, str(folder / MODULES))  # where an objective's hash looks for its imports
    import_module(SHIPPED).__path__.insert(0, str(folder / EXPERIMENTS))  # type: ignore[attr-defined]
    source = folder / OWN / Path(launch.study).name if launch.study.endswith(".py") else launch.study
    asked = design(source, _overrides(launch, together), launch.corpus, launch.tasks)
    require(_fingerprint(source, launch) == launch.fingerprint, f"{launch.study} now gives other settings. {CURE}.")
    return asked


@cache
def read_inputs(folder: Path, together: bool) -> Inputs:
    """Kept for all the jobs of one process."""
    return Inputs(read(folder, together), as_path(Launch.read(folder).out) / DATA)


def take(folder: Path) -> None:
    """Completes the launch in `folder`, and reads it back as a job will."""
    launch, search = Launch.read(folder), list(sys.path)
    asked = design(launch.study, _overrides(launch), launch.corpus, launch.tasks)
    data = {name: _paths(getattr(asked, name)) for name in ("corpus", "tasks") if getattr(launch, name) is None}
    fingerprint, jobs = _fingerprint(launch.study, launch), list(_jobs(asked, launch.shard))
    executions = [setup.request.execution for setup in asked.setups]
    devices = math.lcm(*(execution.devices or execution.fsdp or 1 for execution in executions))
    dataclasses.replace(launch, fingerprint=fingerprint, stages=jobs, devices=devices, **data).write(folder)

    for module, files in _sources(launch.study):
        for name, original in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(original.read_bytes())
        for loaded in [name for name in sys.modules if f"{name}.".startswith(f"{module}.")]:
            del sys.modules[loaded]
    sys.path[:] = search
    logging.disable(logging.WARNING)  # they have been shown, or the first job will show them
    try:
        copied = read(folder)
    except UserError as error:
        raise UserError(
            f"Jobs run a copy of {launch.study} and of the modules beside it, and the copy fails: {error}\n"
            "Paths in a study must be absolute or start from the working directory, not from __file__."
        ) from error
    _check_data(copied, as_path(launch.out))


def _overrides(launch: Launch, together: bool = False) -> dict[str, Any]:
    return launch.overrides if together else launch.overrides | {"distributed": False}


def _paths(sources: Any) -> Any:
    """Sources that are plain paths, which the file may have made from its own location. The others stay with it."""
    try:
        return as_json(sources)
    except UserError:
        return None


def _fingerprint(source: str | Path, launch: Launch) -> str:
    def described(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return [type(value).__name__, described(to_record(value))]
        if hasattr(value, "items"):
            return [[str(key), described(inner)] for key, inner in value.items()]
        if isinstance(value, list | tuple):
            return list(map(described, value))
        return type(value).__name__ if " at 0x" in str(value) else str(value)

    _, arms, settings = read_study(source, launch.overrides)
    free = {"corpus", "tasks", *keys(Execution())}
    return digest(described([arms, {key: value for key, value in settings.items() if key not in free}]))


def _jobs(asked: Design, shard: list[int] | None) -> Iterator[Jobs]:
    for stage in stages(asked):
        if indices := shard_jobs(asked, stage.name, shard) if shard else list(range(stage.jobs)):
            yield Jobs(stage.name, indices, stage.distributed, stage.paired)


def _sources(study: str) -> Iterator[tuple[str, dict[Path, Path]]]:
    """Each module to copy, and its files by their place in the launch's folder."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{SHIPPED}.") and module.__file__:
            yield name, {Path(EXPERIMENTS, Path(module.__file__).name): Path(module.__file__)}
    if not study.endswith(".py"):
        return
    path = Path(study).resolve()
    yield f"isoflop_study_{path.stem}", {Path(OWN, Path(study).name): path}
    waiting, seen = _imported(path) | {name.partition(".")[0] for name in sys.modules}, {"isoflop", "__main__"}
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        found, package = PathFinder.find_spec(name), path.parent / name
        if found is None or name in sys.builtin_module_names:
            continue
        is_package = package in map(Path, found.submodule_search_locations or ())
        files = list(package.rglob("*.py")) if is_package else [package.with_name(f"{name}.py")]
        if is_package or found.origin == str(files[0]):
            waiting = waiting.union(*map(_imported, files))
            yield name, {MODULES / file.relative_to(path.parent): file for file in files}


def _imported(file: Path) -> set[str]:
    """The top-level names that a file imports, even in functions that only training will call."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError:  # in a package's file that the study does not use
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def _check_data(asked: Design, out: Path) -> None:
    """What can be checked on a login node, without reading the corpus or calling the study's data functions."""
    inputs = Inputs(asked, out / DATA)
    for setup in asked.setups:
        if not callable(setup.corpus):
            inputs.corpus(setup)
    if not callable(asked.tasks):
        asked.check_tasks([task.name for task in inputs.tasks])
        for task, setup in product(inputs.tasks, asked.setups):
            setup.finetune_config(task)
    try:
        Budgets(asked, lambda setup: inputs.once(setup, setup.request.without_corpus)).check()
    except UserError:  # the corpus may fill a smaller vocabulary, whose steps fit the budgets
        with tempfile.TemporaryDirectory() as scratch:
            Inputs(asked, Path(scratch)).budgets.check()


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # a dry run writes nothing, even beside the study
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher answers Ctrl-C
    try:
        take(Path(sys.argv[1]))
    except (UserError, OSError) as mistake:
        Path(sys.argv[1], MISTAKE).write_text(str(mistake))
