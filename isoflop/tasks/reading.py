"""Reads one task from its files, and says what it decided."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from isoflop.errors import UserError
from isoflop.tasks import names, targets
from isoflop.tasks.cells import infer_kind, read_rows
from isoflop.tasks.columns import choose_columns
from isoflop.tasks.conll import is_conll, read_sentences
from isoflop.tasks.delimited import SURE, find_header, is_quoted, quotes_hold_breaks
from isoflop.tasks.description import TaskSource
from isoflop.tasks.folders import Files
from isoflop.tasks.glue import GLUE
from isoflop.tasks.labels import listed, rename
from isoflop.tasks.lines import plain_name, read_text, suffix
from isoflop.tasks.prompts import PLAIN, SUMMARIZE, as_text, fill, translate
from isoflop.tasks.rows import hold_out
from isoflop.tasks.tables import Table, read_table
from isoflop.tasks.task import Kind, Split, Task

ROUGE = ("rouge1", "rouge2", "rougeL")

logger = logging.getLogger(__name__)


def read_task(name: str, files: Files, source: TaskSource, official: str | None) -> Task:
    """`official` is the GLUE task that the files are known to be. Without a dev file, some rows are held out."""
    first = next(iter(files.values()))
    if len(first) == 1 and is_conll(first[0], source):
        task = _read_conll(name, files, source)
    else:
        task = _read_tables(name, files, source, official)
    if source.labels:
        task = rename(task, source.labels)
        task = replace(task, metrics=targets.tag_metrics(task.labels)) if task.kind == "tagging" else task
    if not task.dev:
        train, dev = hold_out(task.train, task.kind, source.dev_share, source.split_seed)
        if not dev.inputs:
            raise UserError(f"{first[0]} has too few different texts to hold any out. Add rows, or give --dev.")
        logger.info(
            f"{name}: no dev file, so {len(dev.inputs):,} of {len(task.train.inputs):,} rows are held out "
            f"(--dev-share {source.dev_share:g} --split-seed {source.split_seed})"
        )
        task = replace(task, train=train, dev={"dev": dev})
    if task.kind == "text_to_text":
        train, *dev_splits = (
            Split(fill(task.templates, split.inputs, task.columns), split.targets)
            for split in (task.train, *task.dev.values())
        )
        task = replace(task, train=train, dev=dict(zip(task.dev, dev_splits, strict=True)))
    elif source.kind == "text_to_text" or source.template:
        task = as_text(task, source.template)
    if task.templates:
        logger.info(f"{name}: prompts are {' or '.join(map(repr, task.templates))}")
    return task


def read_glue_table(path: Path, source: TaskSource, wanted: Sequence[str] = (), is_own: bool = False) -> Table:
    """In GLUE's TSV files quotes are text, unless the file could not be read so. Those of one's `own` get a warning."""
    if source.quotes or suffix(path) != ".tsv":
        return read_table([path], source, wanted)
    text = read_text(path, source.encoding)
    if is_quoted(text):
        if text.startswith('"') or quotes_hold_breaks(text):
            return read_table([path], source, wanted)
        if is_own:
            logger.warning(f"{path}: quotes are text, as in GLUE. If a spreadsheet added them, give --quotes csv.")
    is_tabbed = find_header(text, source.separator).separator == "\t"
    return read_table([path], replace(source, quotes="none") if is_tabbed else source, wanted)


def _read_conll(name: str, files: Files, source: TaskSource) -> Task:
    splits = {split: read_sentences(path, source.encoding) for split, (path, *_) in files.items()}
    if source.kind not in (None, "tagging", "text_to_text"):  # which a mixture asks for, and `as_text` refuses
        raise UserError(f"{name} is a tagging task, and cannot be {source.kind}. Leave out --kind.")
    sentences = splits["train"].inputs if "train" in splits else None
    if sentences and (len(sentences) == 1 or all(len(words) == 1 for words in sentences)):
        raise UserError(
            f"{files['train'][0]} needs one word a line, and a blank line between sentences and nowhere else. "
            "If it is a table, name its columns with --text and --label."
        )
    return targets.tagging(name, splits)


def _read_tables(name: str, files: Files, source: TaskSource, official: str | None) -> Task:
    (first_split, first), *others = files.items()
    wanted = [*source.text, *filter(None, [source.label])]
    is_glue_folder = files.keys() != {"train"} and _is_glue_folder(first[0], source)

    def read(paths: list[Path], wanted: list[str]) -> Table:
        if official or is_glue_folder:
            return read_glue_table(paths[0], source, wanted, is_own=not official)
        return read_table(paths, source, wanted)

    table = read(first, wanted)
    texts, label = choose_columns(table, source, official)
    columns = [table.header[index] for index in (*texts, label)]
    glue = official or _glue_with(columns)
    kind, reason = _kind(table, texts, label, source, official)
    if is_glue_folder and kind == "text_to_text" and not (source.kind or source.template):
        kind, reason = "classification", "the folder is laid out like GLUE's"
    if len(texts) > 2 and kind != "text_to_text" and not (source.template or source.kind == "text_to_text"):
        raise UserError(f"--text takes one column or two, and got {len(texts)}. Join them with --template.")
    extractive = not (source.template or source.kind == "text_to_text")
    splits = {first_split: read_rows(table, texts, label, kind, extractive)}
    separator = table.separator
    for split, paths in others:
        table = read(paths, wanted or columns)
        if official or wanted:
            texts, label = choose_columns(table, source, official)
        else:
            *texts, label = (table.find(column, "--text and --label") for column in columns)
        splits[split] = read_rows(table, texts, label, kind, extractive)
    del table

    if kind == "classification":
        literal = is_glue_folder and not official
        task = targets.classification(name, splits, glue, bool(official), literal, source.kind == kind)
    elif kind == "similarity":
        task = targets.similarity(name, splits, glue, bool(official), source.decimal, separator)
    elif kind == "tagging":
        task = targets.tagging(name, splits)
    elif kind == "question_answering":
        task = targets.make_task(name, kind, splits, ("f1", "exact_match"))
    else:
        template, metrics = _purpose(columns, splits, source)
        task = replace(targets.make_task(name, kind, splits, metrics), templates=source.template or (template,))
    if not official:
        found = f" ({listed(task.labels)})" if task.labels else ""
        why = f", as {reason}; --kind changes that" if reason else ""
        logger.info(f"{name}: {kind}{found} from {' and '.join(map(repr, columns[:-1]))} to {columns[-1]!r}{why}")
    return replace(task, columns=tuple(columns[:-1]))


def _is_glue_folder(path: Path, source: TaskSource) -> bool:
    """A folder of TSV files with a GLUE task's header is read as GLUE's are: quotes and labels are as written."""
    is_folder = source.path and Path(source.path).expanduser().is_dir()
    if not is_folder or source.text or source.label or not plain_name(path).startswith(("train.tsv", "dev")):
        return False
    if suffix(path) != ".tsv":
        return False
    text = read_text(path, source.encoding)
    separator, line, evidence = find_header(text)
    keys = set(map(names.column_key, text.split("\n", line)[line - 1].split("\t")))
    return separator == "\t" and evidence >= SURE and any(keys >= set(own) for own in names.GLUE_COLUMNS.values())


def _glue_with(columns: list[str]) -> str | None:
    """CoLA has SST-2's columns, and RTE and WNLI give 0 and 1 opposite meanings, so those are known only by name."""
    keys = tuple(map(names.column_key, columns))
    return next(
        (name for name in ("sst2", "mrpc", "stsb", "qqp", "mnli", "qnli") if names.GLUE_COLUMNS[name] == keys), None
    )


def _kind(table: Table, texts: list[int], label: int, source: TaskSource, official: str | None) -> tuple[Kind, str]:
    """The kind in which the labels are read, before any recasting as text, and the reason if it was inferred."""
    if source.kind and source.kind != "text_to_text":
        return source.kind, ""
    if official:
        return "classification" if GLUE[official].labels else "similarity", ""
    if source.text and source.source and source.target:
        return "text_to_text", ""
    return infer_kind(table, texts, label)


def _purpose(columns: list[str], splits: targets.Splits, source: TaskSource) -> tuple[str, tuple[str, ...]]:
    """The default prompt and the metrics of a text-to-text task: translation, summarisation, or anything else."""
    first, *_, last = map(names.column_key, columns)
    if first in names.LANGUAGE_OF and last in names.LANGUAGE_OF:
        return translate(first, last), ("bleu",)
    if source.text and source.source and source.target:
        return translate(source.source, source.target), ("bleu",)
    rows = next(iter(splits.values()))
    is_shorter = 3 * sum(len(labels[0]) for labels in rows.labels) < sum(len(texts[0]) for texts in rows.inputs)
    if last in names.SUMMARIES or (is_shorter and first not in names.REQUESTS and last not in names.REPLIES):
        return SUMMARIZE, ROUGE
    return PLAIN, ("rougeL", "bleu", "exact_match")
