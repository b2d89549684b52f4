"""Which files of a folder hold which split."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from isoflop.errors import UserError
from isoflop.tasks.lines import plain_name, suffix
from isoflop.tasks.names import LANGUAGE_OF

TASK_FOLDER = "A task's folder has a file with 'train' in its name, and may have one with 'dev' or 'val'."
SPLIT_WORDS = {
    "train": {"train", "training"},
    "dev": {"dev", "devel", "development", "val", "valid", "validation", "testa"},
}
CONLL = (".conllu", ".conll", ".bio", ".iob", ".iob2")
CONLL_2003 = (".train", ".testa", ".testb")
TABLES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq")
ALIGNED = "line-aligned"
FORMATS = (*CONLL, ALIGNED, ".txt", *CONLL_2003, *TABLES)  # in order of preference: a treebank has raw .txt as well
SIDES = {*LANGUAGE_OF, "source", "target", "src", "tgt", "text", "label", "labels"}  # what an aligned file may hold

Files = dict[str, list[Path]]  # of each split: one file, or line-aligned ones

logger = logging.getLogger(__name__)


def task_folders(folder: Path) -> list[Path]:
    """The folder if it is a task, or else those below it that are."""
    if any(_formats(_named(folder, split)) for split in SPLIT_WORDS):
        return [folder]
    children = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    found = {child: task_folders(child) for child in children}
    folders = [task_folder for inside in found.values() for task_folder in inside]
    # Where nothing was found, the level above reports the whole folder in one line.
    for child in children if folders else ():
        if not found[child]:
            logger.warning("Skipped %s, which holds no task. %s", child, TASK_FOLDER)
    return folders


def split_files(folder: Path) -> Files:
    """The files of `train` and of `dev`, or of MNLI's `matched` and `mismatched`, as far as there are any."""
    formats = {split: _formats(_named(folder, split)) for split in SPLIT_WORDS}
    is_glue = any(plain_name(path) == "train.tsv" for path in formats["train"].get(".tsv", ()))
    order = [".tsv", *FORMATS] if is_glue else FORMATS
    order = sorted(order, key=lambda form: not all(form in found for found in formats.values()))
    files: Files = {}
    for split, found in formats.items():
        for form in [form for form in order if form in found][:1]:
            files |= {split: found[form]} if form == ALIGNED else _one_each(split, found[form])
    return files


def unsplit_files(path: Path) -> list[Path]:
    """All the rows of a task that has no splits: a file with any that are aligned with it, or a folder's only data."""
    if not path.is_dir():
        stem = _without_column(path)
        siblings = [file for file in _visible(path.parent) if _without_column(file) == stem]
        aligned = _formats(siblings).get(ALIGNED, [])
        return aligned if path in aligned else [path]
    formats = _formats(_visible(path))
    tables = [file for form in (*CONLL, *TABLES) for file in formats.get(form, ())]
    return formats.get(ALIGNED) or (tables if len(tables) == 1 else [])


def is_split_name(path: Path) -> bool:
    words = set(re.findall("[a-z]+", Path(plain_name(path)).stem))
    return words <= {"test", "matched", "mismatched", "of", "diagnostic"}.union(*SPLIT_WORDS.values())


def column_of(path: Path) -> str:
    """What a line-aligned file holds: the last word of its name, such as `fr`."""
    return ["", *re.findall("[a-z]+", plain_name(path).removesuffix(".txt"))][-1]


def _without_column(path: Path) -> str:
    return plain_name(path).removesuffix(".txt").removesuffix(column_of(path))


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith((".", "~$")))


def _named(folder: Path, split: str) -> list[Path]:
    return [path for path in _visible(folder) if SPLIT_WORDS[split] & set(re.findall("[a-z]+", plain_name(path)))]


def _formats(paths: list[Path]) -> dict[str, list[Path]]:
    formats = defaultdict(list)
    sides = [path for path in paths if column_of(path) in SIDES]
    if len(sides) == len(set(map(column_of, sides))) > 1:
        formats[ALIGNED] = sides
    for path in paths:
        if suffix(path) in FORMATS:
            formats[suffix(path)].append(path)
    return dict(formats)


def _one_each(split: str, paths: list[Path]) -> Files:
    stems = {path: Path(plain_name(path)).stem for path in paths}
    paths = [path for path in paths if stems[path] == split] or paths
    halves = {match[0]: [path] for path in paths if (match := re.search("(mis)?matched", stems[path]))}
    if split == "dev" and len(halves) == 2:
        return dict(sorted(halves.items()))
    if len(paths) > 1:
        names = ", ".join(path.name for path in paths)
        raise UserError(f"{paths[0].parent} has several {split} files: {names}. Keep one, or give --train and --dev.")
    return {split: paths}
