"""A table's cells as the inputs and labels of one kind of task, and which kind that is."""

import ast
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from isoflop.errors import UserError
from isoflop.tasks import names
from isoflop.tasks.labels import NUMERAL, fold, tidy
from isoflop.tasks.rows import Rows
from isoflop.tasks.squad import NOWHERE, answers
from isoflop.tasks.tables import Table
from isoflop.tasks.task import Kind

MANY = 20  # more different labels than this, most of them unique, are not classes
VERDICTS = {"true", "false", "yes", "no", "maybe", "0", "1"}
# A list in a CSV cell, as pandas or JSON writes it, or NumPy, which leaves out the commas.
ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?(?:0|[1-9]\d*+)""")
PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{ITEM.pattern})(?:[\s,]++|(?=\])))*+\]")


def infer_kind(table: Table, texts: Sequence[int], label: int) -> tuple[Kind, str]:
    """The kind that the labels suggest, and why."""
    first, name, inputs = table.rows[0], table.keys[label], tuple(table.keys[index] for index in texts)
    has_passage = name in ("answer", "answers") and (inputs in names.QUESTIONS or _has_offsets(first[label]))
    if has_passage and not {fold(str(cell)) for cell in table.cells(label)} <= VERDICTS:
        return "question_answering", "each question has a passage"
    if name in names.TAGS and isinstance(first[label], str):
        lengths = [list(map(len, _lists(table, column))) for column in (texts[0], label)]
        if sum(words == tags > 1 for words, tags in zip(*lengths, strict=True)) > len(table.rows) / 2:
            return "tagging", "each word has a label"
    if isinstance(first[label], list):
        if name in names.TAGS or (isinstance(first[texts[0]], list) and name in (*names.CLASSES, "tag")):
            return "tagging", "each word has a label"
        if name not in names.CLASSES:
            return "text_to_text", "the labels are lists of texts"
    if name in (*names.REPLIES, *names.SUMMARIES, *names.LANGUAGE_OF) and not has_passage:
        return "text_to_text", f"the label is '{table.header[label]}'"
    counts = Counter(_single_labels(table, label))
    numerals = {text: count for text, count in counts.items() if NUMERAL.fullmatch(text)}
    is_mostly_unique = len(counts) > len(table.rows) / 2
    if numerals and sum(numerals.values()) > (len(table.rows) - counts[""]) / 2:
        if not all(re.fullmatch(r"[-+−]?\d+", tidy(text)) for text in numerals):
            return "similarity", "the labels are not all whole numbers"
        if name in names.NUMBERS and (len(texts) == 2 or len(counts) > MANY / 2):
            return "similarity", "the labels are scores"
        if is_mostly_unique and len(counts) > MANY and name not in names.CLASSES:
            return "similarity", "most labels are different numbers"
        return "classification", "the labels are whole numbers"
    has_phrases = sum(text.count(" ") for text in counts) >= 2 * len(counts)
    if is_mostly_unique and (len(counts) > MANY) + has_phrases > (name in names.CLASSES):
        return "text_to_text", "most labels are different texts"
    return "classification", "the labels repeat"


def input_texts(table: Table, texts: Sequence[int], kind: Kind) -> list[tuple[str, ...]]:
    if kind == "tagging":
        return list(map(tuple, _lists(table, texts[0])))
    shared: dict[str, str] = {}  # a passage is kept once, however many questions it has
    columns = [table.texts(column) for column in texts]
    if kind == "question_answering":
        if len(texts) < 2:
            raise UserError(f"Questions need a passage. Give --text QUESTION PASSAGE. {table.path}: {table.listing()}")
        columns[1] = [shared.setdefault(passage, passage) for passage in columns[1]]
    return list(zip(*columns, strict=True))


def read_rows(table: Table, texts: Sequence[int], label: int, kind: Kind, extractive: bool) -> Rows:
    """Every row must have a text and a label. An `extractive` answer must be in its passage."""
    inputs, cells = input_texts(table, texts, kind), table.cells(label)
    labels: list
    if kind == "question_answering":
        starts = table.cells(table.keys.index("answerstart")) if "answerstart" in table.keys else [None] * len(cells)
        labels = [answers(cell, asked[1], start) for cell, asked, start in zip(cells, inputs, starts, strict=True)]
    elif kind == "tagging":
        labels = _lists(table, label)
    elif kind == "text_to_text":
        lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
        labels = [[text for item in items if (text := table.text(item, row))] for row, items in enumerate(lists)]
    else:
        labels = _single_labels(table, label)
    for row, (asked, written) in enumerate(zip(inputs, labels, strict=True)):
        if not written and kind == "question_answering":
            problem = "has no answer. Unanswerable questions, as in SQuAD 2.0, are not supported: remove them"
        elif not written:
            problem = f"has no label in '{table.header[label]}'. Fill it in, or remove the row"
        elif not any(asked):
            problem = "has no text. Fill it in, or remove the row"
        elif kind == "tagging" and (len(asked) != len(written) or not (all(asked) and all(written))):
            problem = f"has {sum(map(bool, asked))} words and {sum(map(bool, written))} tags. Give each word one"
        elif kind == "question_answering" and extractive and any(answer[0] == NOWHERE for answer in written):
            problem = "has an answer that is not in its passage. Correct it, or give --kind text_to_text"
        else:
            continue
        begins = f" It begins {' '.join(asked).strip()[:40]!r}." if any(asked) else ""
        raise UserError(f"{table.place(row)}: the row {problem}.{begins}")
    for position, column in enumerate(texts if kind in ("classification", "similarity") else ()):
        if not any(asked[position] for asked in inputs):
            raise UserError(f"{table.path}: the column '{table.header[column]}' is empty in every row. Fill it in.")
    place = Table(table.path, (), (), table.lines).place  # without the cells, which can then be freed
    return Rows(inputs, labels, lambda row, _: place(row))


def _has_offsets(cell: object) -> bool:
    return isinstance(cell, dict) or (isinstance(cell, list) and any(isinstance(item, dict) for item in cell))


def _single_labels(table: Table, column: int) -> list[str]:
    for row, cell in enumerate(() if table.separator else table.cells(column)):
        if isinstance(cell, list) and len(cell) > 1:
            raise UserError(f"{table.place(row)}: the row has several labels. Keep one, or give --kind tagging.")
    return table.texts(column)


def _lists(table: Table, column: int) -> list[list[str]]:
    """Each row's words or tags: a list, a printed list, or a text with spaces between them."""
    cells = table.cells(column)
    if sum(isinstance(cell, str) and bool(PRINTED_LIST.fullmatch(cell)) for cell in cells) > len(cells) / 2:
        cells = [_printed_list(table, cell, row) for row, cell in enumerate(cells)]
    return [
        [table.text(item, row) for item in cell] if isinstance(cell, list) else table.text(cell, row).split()
        for row, cell in enumerate(cells)
    ]


def _printed_list(table: Table, cell: object, row: int) -> list:
    text = table.text(cell, row) or "[]"
    if PRINTED_LIST.fullmatch(text):
        with suppress(ValueError):
            return json.loads(text)
        with suppress(SyntaxError, ValueError):
            return list(map(ast.literal_eval, ITEM.findall(text)))
    raise UserError(f"{table.place(row)}: {text[:40]} is not a whole list, as the other rows' are. Correct it.")
