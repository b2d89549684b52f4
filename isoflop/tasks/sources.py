"""Finds the tasks that a source names: a file, a task's folder, a folder of them, a mixture, or GLUE on the Hub."""

import logging
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from isoflop.errors import UserError, unknown
from isoflop.settings import require
from isoflop.tasks.description import Place, TaskSource, as_source, mixture, task
from isoflop.tasks.folders import TASK_FOLDER, Files, column_of, is_split_name, split_files, task_folders, unsplit_files
from isoflop.tasks.glue import GLUE, PAPER_TASKS, glue_name, hub_files
from isoflop.tasks.labels import match_labels, with_model_labels
from isoflop.tasks.lines import read_text, suffix
from isoflop.tasks.names import LANGUAGE_OF, column_key
from isoflop.tasks.prompts import as_text, mix
from isoflop.tasks.reading import read_task
from isoflop.tasks.task import Task

__all__ = ["TaskSource", "as_text", "load_task", "load_tasks", "match_labels", "mixture", "task", "with_model_labels"]

logger = logging.getLogger(__name__)


def load_tasks(sources: Sequence[Place | TaskSource]) -> list[Task]:
    """Reads and checks every task, in the order given; those inside one folder are sorted by path."""
    return _distinct([found for source in sources for found in _read(as_source(source), for_training=True)])


def load_task(source: Place | TaskSource, for_training: bool = True) -> Task:
    """Reads exactly one task. If it is not for training, a lone file is all dev data, and `train` may be empty."""
    found = _read(as_source(source), for_training)
    (_, first), other = next(found), next(found, None)
    require(other is None, f"{source} holds several tasks. Name one of them, or run them all in a study.")
    return first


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
    raise UserError(f"{source} does not exist. Give a task's file or folder, a folder of tasks, or {hint} for the Hub.")


def name_of(path: Path) -> str:
    """A folder's name, a file's stem, or for a file like `train.csv` its folder's name."""
    path = Path(os.path.normpath(path.absolute()))  # not resolve(): a link's own name is the one the user chose
    if path.is_dir():
        return path.name
    return path.parent.name if is_split_name(path) else Path(path.name.removesuffix(".gz")).stem


def _distinct(found: list[tuple[str, Task]]) -> list[Task]:
    origins: dict[str, str] = {}
    for origin, loaded in found:
        key = loaded.name.lower()  # names become folders, and some file systems ignore case
        if key in origins:
            raise UserError(f"{origins[key]} and {origin} are both called '{loaded.name}'. Rename or leave out one.")
        origins[key] = origin
    return [loaded for _, loaded in found]


def _read(source: TaskSource, for_training: bool) -> Iterator[tuple[str, Task]]:
    """Each task, with where it came from."""
    require(str(source), "No task is named. Give --task, or --train and --dev.")
    path = Path(str(source)).expanduser()
    if source.parts:
        as_texts = [(replace(part, kind=part.kind or "text_to_text"), weight) for part, weight in source.parts]
        found = [(read, weight) for part, weight in as_texts for read in _read(part, for_training)]
        require(
            not any(part.parts for (_, part), _ in found), "A mixture cannot hold another. List all the tasks in one."
        )
        _distinct([read for read, _ in found])
        yield str(source), mix(_safe(source.name or ""), [(part, weight) for (_, part), weight in found])
    elif path.suffix.lower() == ".toml":
        require(replace(source, kind=None) == task(source.path), f"Write the options of {path}'s tasks in that file.")
        described = _described(path)
        yield from _read(replace(described, kind=described.kind or source.kind), for_training)
    elif source.path and not path.exists():
        for name in hub_names(path):
            yield f"glue/{name}", read_task(_safe(source.name or name), hub_files(name, for_training), source, name)
    else:
        try:
            places = list(_local_files(path, source, for_training))
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
        for place, files in places:
            yield str(place), _read_local(place, files, source, for_training)


def _local_files(path: Path, source: TaskSource, for_training: bool) -> Iterator[tuple[Path, Files]]:
    if not path.is_dir():
        train = source.train or (source.path if for_training or source.dev else None)
        given = {"train": train, "dev": source.dev or (None if train else source.path)}
        yield path, {split: _given_files(Path(file).expanduser(), source) for split, file in given.items() if file}
        return
    require(
        source.path and not source.dev,
        f"{path} is a folder. Give it to --task alone, or give files to --train and --dev.",
    )
    folders = task_folders(path)
    yield from ((folder, split_files(folder)) for folder in folders)
    if not folders:
        files = unsplit_files(path)
        require(files, f"Found no task in {path}. {TASK_FOLDER} Or give the file itself.")
        yield path, {"train" if for_training else "dev": files}


def _given_files(path: Path, source: TaskSource) -> list[Path]:
    require(
        path.exists() and not path.is_dir(),
        f"{path} {'is a folder' if path.exists() else 'does not exist'}. Give a file.",
    )
    # reviews_en.txt beside reviews_de.txt may well be a table of its own.
    is_alone = suffix(path) == ".txt" and column_of(path) in LANGUAGE_OF and not (source.source or source.target)
    return [path] if is_alone else unsplit_files(path)


def _read_local(place: Path, files: Files, source: TaskSource, for_training: bool) -> Task:
    name = name_of(place)
    official = glue_name(name) if glue_name(name) in GLUE and not (source.text or source.label) else None
    require("train" in files or not for_training, f"{place} has no train file. Add one, or give a file to --train.")
    if official and place.is_dir():
        require(files.keys() != {"train"}, f"{place} has no dev file, which a GLUE task needs. Add dev.tsv.")
    if "train" in files and "dev" in files and files["train"][0].samefile(files["dev"][0]):
        logger.warning(f"{name}: the dev file is the training file, so the scores are not those of unseen rows.")
    if source.path and not (for_training or source.dev or official or place.is_dir()):
        logger.info(f"{name}: every row is scored; for those that fine-tuning held out, give the file to --train")
    if not for_training and len(files) > 1:
        files = {split: paths for split, paths in files.items() if split != "train"}
    if not place.is_dir() and len(next(iter(files.values()))) > 1 and column_of(place) in LANGUAGE_OF:
        is_target = column_key(source.target or "") == column_key(column_of(place))
        source = source if source.source or is_target else replace(source, source=column_of(place))
    loaded = read_task(_safe(source.name or official or name), files, source, official)
    direction = re.match(r"translate \w+ to", "".join(loaded.templates)) and source.target and not source.name
    return (
        replace(loaded, name=_safe("-".join(filter(None, [name, source.source, source.target]))))
        if direction
        else loaded
    )


def _described(path: Path) -> TaskSource:
    """A TOML file has a `[[task]]` for each part of a mixture. Its paths are relative to the file."""
    try:
        entries = tomllib.loads(read_text(path)).get("task")
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
    is_list = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
    require(is_list, f'{path} needs a [[task]] line for each task, and below it path = "..." and any options.')
    parts = {}
    for entry in entries or ():
        weight = entry.pop("weight", 1)
        for key in entry.keys() & {"path", "train", "dev"}:
            beside = path.parent / Path(str(entry[key])).expanduser()
            require(
                entry[key] and beside.suffix.lower() != ".toml", f"{path}: {key} must name a data file or a folder."
            )
            entry[key] = beside if beside.exists() or task(entry[key]).is_local else entry[key]
        require(task(**entry) not in parts, f"{path} lists {task(**entry)} twice. Keep one.")
        parts[task(**entry)] = weight
    return next(iter(parts)) if len(parts) == 1 else mixture(parts, name=path.stem)


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip(".") or "task"
