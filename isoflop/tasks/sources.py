"""Finds the tasks that `--tasks` names: a task's folder, a folder of them, or GLUE on the Hub."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from isoflop.errors import UserError, unknown
from isoflop.tasks.conll import holds_tagging_task, read_tagging_task
from isoflop.tasks.glue import GLUE, PAPER_TASKS, glue_name, holds_tsv_task, read_hub_task, read_tsv_task
from isoflop.tasks.task import Task

TASK_FOLDER = "A task is a folder with train.tsv and dev.tsv, or with train and dev files in CoNLL or CoNLL-U."

logger = logging.getLogger(__name__)


def load_tasks(sources: Sequence[str | Path]) -> list[Task]:
    """Reads and checks every task, in the order given; those inside one folder are sorted by path."""
    tasks = []
    origins: dict[str, Path] = {}
    for source in sources:
        for origin, task in _read_source(Path(source).expanduser()):
            key = task.name.lower()  # names become folders, and some file systems ignore case
            if key in origins:
                raise UserError(f"{origins[key]} and {origin} are both called '{task.name}'. Rename or leave out one.")
            origins[key] = origin
            tasks.append(task)
    return tasks


def _read_source(source: Path) -> Iterator[tuple[Path, Task]]:
    if not source.exists():
        for name in hub_names(source):
            yield Path("glue", name), read_hub_task(name)
        return
    if not source.is_dir():
        raise UserError(f"{source} is a file. {TASK_FOLDER} Give the folder.")
    try:
        folders = _task_folders(source)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not folders:
        raise UserError(f"Found no task in {source}. {TASK_FOLDER}")
    for folder in folders:
        read = read_tsv_task if holds_tsv_task(folder) else read_tagging_task
        yield folder, read(folder, _task_name(folder))


def hub_names(source: Path) -> Sequence[str]:
    """The GLUE tasks that a source which is not on disk stands for."""
    match [part.lower() for part in source.parts]:
        case ["glue"]:
            return PAPER_TASKS
        case ["glue", name] if glue_name(name) in GLUE:
            return [glue_name(name)]
        case ["glue", name]:
            raise unknown("GLUE task", name, GLUE)
    hint = f"glue/{glue_name(source.name)}" if glue_name(source.name) in GLUE else "glue/NAME"
    raise UserError(f"{source} does not exist. Give a task's folder, a folder of tasks, or {hint} to use the Hub.")


def _task_folders(folder: Path) -> list[Path]:
    if holds_tsv_task(folder) or holds_tagging_task(folder):
        return [folder]
    children = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    found = {child: _task_folders(child) for child in children}
    folders = [task_folder for inside in found.values() for task_folder in inside]
    # Where nothing was found, the level above reports the whole folder in one line.
    for child in children if folders else ():
        if not found[child]:
            logger.warning("Skipped %s, which holds no task. %s", child, TASK_FOLDER)
    return folders


def _task_name(folder: Path) -> str:
    name = Path(os.path.normpath(folder.absolute())).name  # not resolve(): a link's own name is the one the user chose
    return re.sub(r"[^\w.-]+", "_", name).strip(".") or "task"
