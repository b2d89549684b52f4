"""Chooses a table's text and label columns where the user has not."""

import re
from collections.abc import Iterable, Sequence

from isoflop.errors import UserError
from isoflop.tasks import names
from isoflop.tasks.description import TaskSource
from isoflop.tasks.glue import GLUE
from isoflop.tasks.headers import NUMBER
from isoflop.tasks.names import column_key
from isoflop.tasks.prompts import placeholders
from isoflop.tasks.tables import Table


def choose_columns(table: Table, source: TaskSource, glue: str | None) -> tuple[list[int], int]:
    """The positions of the texts and of the label. `glue` is the GLUE task that the table is known to be."""
    keys = table.keys
    if source.label:
        label = table.find(source.label, "--label")
    elif glue:
        name = "2" if _is_bare_cola(table, glue) else GLUE[glue].columns[-1]
        label = table.find("label" if "label" in keys and column_key(name) not in keys else name, "--label")
    elif _languages(table) and (source.source or source.target or set(keys).isdisjoint(names.LABELS)):
        first, label = _direction(table, source)
        return [first], label
    else:
        label = _guess_label(table, [table.find(name, "--text") for name in source.text])
    texts = choose_texts(table, source, glue, label)
    if label in texts:
        raise UserError(f"The column '{table.header[label]}' is both an input and the label, which gives it away.")
    return texts, label


def choose_texts(table: Table, source: TaskSource, glue: str | None, label: int | None = None) -> list[int]:
    fields = placeholders(source.template)
    wanted: Sequence[str] = source.text
    if not wanted and glue:
        has_own_names = set(names.GLUE_COLUMNS[glue][:-1]) <= set(table.keys) or not GLUE[glue].hub_texts
        wanted = GLUE[glue].columns[:-1] if has_own_names else GLUE[glue].hub_texts
        wanted = ["4"] if _is_bare_cola(table, glue) else wanted
    if not wanted and source.source and column_key(source.source) in table.keys:
        wanted = [source.source]
    named = [table.find(field, "--template") for field in fields if column_key(field) in table.keys]
    if not wanted and fields and len(named) == len(fields):
        guessed = _guess_texts(table, label) or []
        return guessed if set(guessed) == set(named) else named  # a question stays before its passage
    texts = [table.find(name, "--text") for name in wanted] or _guess_texts(table, label)
    if not texts:
        raise UserError(f"Which column of {table.path} holds the text? {table.listing()} Name it with --text.")
    return list(dict.fromkeys(texts + named))


def id_column(table: Table) -> int | None:
    return next((table.keys.index(name) for name in names.IDS if name in table.keys), None)


def _is_bare_cola(table: Table, glue: str) -> bool:
    return glue == "cola" and "sentence" not in table.keys


def _languages(table: Table) -> list[int]:
    found = [index for index, key in enumerate(table.keys) if key in names.LANGUAGE_OF]
    return found if len(found) > 1 else []


def _direction(table: Table, source: TaskSource) -> tuple[int, int]:
    """Of two languages, the one not named is the other side, and English is the source unless told otherwise."""
    languages, start = _languages(table), source.source or next(iter(source.text), None)
    first = table.find(start, "--source") if start else None
    second = table.find(source.target, "--target") if source.target else None
    if first is None and "english" in table.keys and table.keys.index("english") != second:
        first = table.keys.index("english")
    rest = [index for index in languages if index not in (first, second)]
    if len(rest) == 1:
        first, second = (rest[0] if first is None else first), (rest[0] if second is None else second)
    if first is None or second is None or first == second:
        there = [table.header[index] for index in languages]
        raise UserError(
            f"{table.path.parent} has the languages {', '.join(there)}. "
            f"Choose two, as in --source {there[0]} --target {there[1]}."
        )
    return first, second


def _guess_label(table: Table, texts: list[int]) -> int:
    keys = {key: index for index, key in enumerate(table.keys) if index not in texts}
    known = list(_glue_columns(keys)[-1:]) or [name for name in names.LABELS if name in keys]
    if keys.keys() & {"instruction", "prompt"}:  # such data often has a `category` too
        known = [name for name in known if name in (*names.REPLIES, "label")] or known
    if known and (len(known) == 1 or known[0] in ("label", "labels", "target", "nertags")):
        return table.find(table.header[keys[known[0]]], "--label")
    rest = [index for index in _data_columns(table) if index not in texts]
    if not known and len(rest) == (1 if texts else 2):
        cells = {index: table.texts(index) for index in rest}
        label = min(rest, key=lambda index: sum(map(len, cells[index])))
        if texts or len(set(cells[label])) < len(table.rows) or all(map(NUMBER.fullmatch, cells[label])):
            return label
    raise UserError(
        f"Which columns of {table.path} are the text and the label? {table.listing()} Give --text and --label."
    )


def _guess_texts(table: Table, label: int | None) -> list[int] | None:
    keys = {key: name for index, (key, name) in enumerate(zip(table.keys, table.header, strict=True)) if index != label}
    # With no label chosen, an `answer` column is most likely that label.
    pairs: list[tuple[str, ...]] = [pair for pair in names.PAIRS if set(pair) <= keys.keys()]
    pairs = [pair for pair in pairs if label is not None or "answer" not in pair]
    if glue := _glue_columns(table.keys):
        pairs = [glue[:-1]] if label in (None, table.keys.index(glue[-1])) else pairs
    singles = [name for name in names.TEXTS if name in keys]
    if pairs or len(singles) == 1 or singles[:1] in (["text"], ["sentence"]):
        return [table.find(keys[name], "--text") for name in (pairs[0] if pairs else singles[:1])]
    rest = [index for index in _data_columns(table) if index != label and table.keys[index] not in names.LABELS]
    return rest if len(rest) == 1 else None


def _glue_columns(keys: Iterable[str]) -> tuple[str, ...]:
    """QNLI's columns include SST-2's, so the longest match wins."""
    return max((own for own in names.GLUE_COLUMNS.values() if set(own) <= set(keys)), key=len, default=())


def _data_columns(table: Table) -> list[int]:
    """Those that are neither ids nor empty."""
    return [
        index
        for index, name in enumerate(table.header)
        if column_key(name) not in names.IDS
        and not re.search(r"[\W_]id$", name.lower())
        and any(row[index] not in ("", None) for row in table.rows)
    ]
