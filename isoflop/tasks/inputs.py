"""Unlabelled rows for `predict`, in the order of their file."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isoflop.errors import UserError
from isoflop.settings import require
from isoflop.tasks.cells import input_texts
from isoflop.tasks.columns import choose_texts, id_column
from isoflop.tasks.conll import is_conll, read_sentences
from isoflop.tasks.delimited import SURE, find_header
from isoflop.tasks.description import Place, TaskSource, task
from isoflop.tasks.folders import TABLES
from isoflop.tasks.glue import GLUE, glue_name
from isoflop.tasks.labels import match_labels
from isoflop.tasks.lines import each_line, read_text, suffix
from isoflop.tasks.predictions import Inputs, prediction_file, write_predictions
from isoflop.tasks.prompts import PLAIN, QUESTION, fill, placeholders, translate
from isoflop.tasks.reading import read_glue_table
from isoflop.tasks.sources import name_of
from isoflop.tasks.tables import Table, read_table
from isoflop.tasks.task import Kind

__all__ = ["Inputs", "match_labels", "prediction_file", "read_inputs", "write_predictions"]

logger = logging.getLogger(__name__)


def read_inputs(
    file: Place, kind: Kind, text: str | Sequence[str] | None = None, glue: str | None = None, **options: Any
) -> Inputs:
    """Reads a table, SQuAD's JSON, CoNLL, or one text a line. Any labels in it are only passed through.

    The options are `task`'s: `template`, `source`, `target`, `separator`, `quotes` and `encoding`.
    `glue` names the GLUE task of a file whose folder does not.
    """
    path, source = Path(file).expanduser(), task(file, kind=kind, text=text, **options)
    require(path.exists() and not path.is_dir(), f"{path} is not a file. Give the file whose rows are to be predicted.")
    name = glue_name(glue or name_of(path))
    name = "mnli" if name in ("ax", "diagnostic") else name
    require(name in GLUE or not glue, f"Unknown GLUE task '{glue}'. Choose from: {', '.join(GLUE)}.")
    glue = name if name in GLUE else None
    table = _read(path, source, glue)
    texts = choose_texts(table, source, glue if table.header != ["text"] else None)
    columns = [table.header[index] for index in texts]
    inputs = input_texts(table, texts, kind)
    if table.keys not in (["text"], ["words"]):
        logger.info(f"{path}: the text is the column {' and '.join(map(repr, columns))}; --text changes that")
    if empty := [row for row, asked in enumerate(inputs) if not any(asked)]:
        logger.warning(f"{table.place(empty[0])}: no text, so the prediction means nothing ({len(empty):,} such rows).")
    if kind == "text_to_text":
        if table.header == ["text"] and len(named := placeholders(source.template)) == 1:
            columns = named  # plain lines have no name of their own
        inputs = fill(source.template or [_template(source, glue, table, texts)], inputs, columns, glue)
    elif len(texts) > 2:
        raise UserError(f"--text takes one column or two, and got {len(texts)}.")
    column = id_column(table)
    ids = table.texts(column) if column is not None else []
    ids = ids if ids and all(ids) else list(map(str, range(len(inputs))))
    return Inputs(path, kind, inputs, ids, tuple(table.header), table.rows, glue)


def _read(path: Path, source: TaskSource, glue: str | None) -> Table:
    if source.kind == "tagging" and is_conll(path, source, needs_gaps=True):
        return Table(path, ["words"], [[list(words)] for words in read_sentences(path, source.encoding, False).inputs])
    if suffix(path) not in TABLES and not (source.text or source.separator):
        content = read_text(path, source.encoding)
        tabs = ["\t" in line.strip() for line in each_line(content) if not line.isspace()]
        is_tabbed = sum(tabs) > len(tabs) / 2  # a table, whatever its columns are called
        if not is_tabbed and find_header(content).evidence < SURE:
            return _read_lines(path, content)
    return read_glue_table(path, source, source.text) if glue else read_table([path], source, source.text)


def _read_lines(path: Path, content: str) -> Table:
    lines = dict(enumerate(map(str.strip, each_line(content.rstrip() + "\n")), 1))
    filled = {number: [line] for number, line in lines.items() if line}
    require(filled, f"{path} has no rows.")
    if len(filled) < len(lines):
        logger.warning(f"{path}: passed over {len(lines) - len(filled):,} blank lines.")
    return Table(path, ["text"], list(filled.values()), list(filled))


def _template(source: TaskSource, glue: str | None, table: Table, texts: list[int]) -> str:
    if source.source and source.target:
        return translate(source.source, source.target)
    if glue:
        return GLUE[glue].prompt
    return QUESTION if [table.keys[index] for index in texts] == ["question", "context"] else PLAIN
