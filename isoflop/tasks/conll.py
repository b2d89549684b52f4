"""Token tagging from CoNLL-U and CoNLL files: one word a line, and a blank line after each sentence."""

import re
from collections import Counter
from itertools import groupby
from pathlib import Path

from isoflop.errors import UserError
from isoflop.tasks.lines import numbered_lines
from isoflop.tasks.rows import Label, Row, label_texts, make_splits, plain_name, visible_files
from isoflop.tasks.scores import ENTITY_TAG, OUTSIDE
from isoflop.tasks.task import Task

# In order of preference: a treebank has raw .txt beside its .conllu. The last two are CoNLL-2003's.
SUFFIXES = (".conllu", ".conll", ".bio", ".iob", ".iob2", ".txt", ".train", ".testa")
SPLIT_WORDS = {
    "train": {"train", "training"},
    "dev": {"dev", "devel", "development", "val", "valid", "validation", "testa"},
}
WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
HEADER = re.compile(r"(word|token|form)s? (\w*tag|label|ner|pos|upos)s?", re.IGNORECASE)
CONLLU_COLUMNS = 10

Line = tuple[int, list[str]]  # a line's number and its cells


def holds_tagging_task(folder: Path) -> bool:
    return any(_candidates(folder, split) for split in SPLIT_WORDS)


def read_tagging_task(folder: Path, name: str) -> Task:
    train_file = _split_file(folder, "train")
    train, dev = read_sentences(train_file), read_sentences(_split_file(folder, "dev"))
    if len(train) == 1 or all(len(row.inputs) == 1 for row in train):
        raise UserError(f"{train_file} needs one word a line, and a blank line between sentences and nowhere else.")
    labels = label_texts(train)
    # One stray tag would otherwise turn entity F1 into another metric.
    if any(label.startswith(("B-", "I-")) for label in labels):
        for label in (label for row in train for label in row.labels if not ENTITY_TAG.fullmatch(label.text)):
            raise label.error("stands among BIO tags but is not one. Write O, or a type after B- or I-.")
    indices = {label: index for index, label in enumerate(labels)}
    has_background = OUTSIDE in labels or all(map(ENTITY_TAG.fullmatch, labels))
    metrics = ("f1", "accuracy") if has_background else ("accuracy",)
    return Task(name, "tagging", labels, *make_splits("tagging", indices, train, {"dev": dev}), metrics)


def read_sentences(path: Path) -> list[Row]:
    """Words with their UPOS tags (CoNLL-U) or with the tags of the last column (CoNLL)."""
    lines = _lines(path)
    filled = [cells for _, cells in lines if cells]
    if not filled:
        raise UserError(f"{path} has no sentences. Every split needs at least one.")
    # The shape is the majority's, so that a message points at the odd line even when that comes first.
    width = Counter(map(len, filled)).most_common(1)[0][0]
    numbered = width > 2 and sum(bool(WORD_NUMBER.fullmatch(cells[0])) for cells in filled) > len(filled) / 2
    if plain_name(path).endswith(".conllu"):
        width, numbered = CONLLU_COLUMNS, True
    blocks = groupby(lines, key=lambda line: bool(line[1]))
    rows = [_sentence(path, list(block), width, numbered) for has_cells, block in blocks if has_cells]
    if HEADER.fullmatch(f"{rows[0].inputs[0]} {rows[0].labels[0].text}"):
        raise rows[0].labels[0].error("looks like a column's name. CoNLL files have no header: remove the line.")
    return rows


def _candidates(folder: Path, split: str) -> list[Path]:
    named = [path for path in visible_files(folder) if SPLIT_WORDS[split] & set(re.findall("[a-z]+", plain_name(path)))]
    by_suffix = ([path for path in named if plain_name(path).endswith(suffix)] for suffix in SUFFIXES)
    return next(filter(None, by_suffix), [])


def _split_file(folder: Path, split: str) -> Path:
    paths = _candidates(folder, split)
    if not paths:
        raise UserError(f"{folder} has no {split} file. Add one with '{split}' in its name, such as {split}.conll.")
    if len(paths) > 1:
        raise UserError(f"{folder} has several {split} files: {', '.join(path.name for path in paths)}. Keep one.")
    return paths[0]


def _lines(path: Path) -> list[Line]:
    """Every line but the comments. Those that end a sentence have no cells."""
    texts = [(number, line.rstrip().lstrip(" ")) for number, line in numbered_lines(path)]
    tabbed = any("\t" in text for _, text in texts)
    lines: list[Line] = []
    for number, text in texts:
        if not text or text.startswith("-DOCSTART-"):
            lines.append((number, []))
        elif not _is_comment(path, text, tabbed):
            lines.append((number, re.split(r" *\t *" if tabbed else " +", text)))
    return lines


def _is_comment(path: Path, text: str, tabbed: bool) -> bool:
    if plain_name(path).endswith(".conllu"):
        return text.startswith("#")
    # Elsewhere '#' and '#hashtag' are words, so a comment is only what cannot be a word with its tag.
    return text.startswith("# ") and (tabbed or " = " in text)


def _sentence(path: Path, lines: list[Line], width: int, numbered: bool) -> Row:
    is_conllu = numbered and width == CONLLU_COLUMNS
    words: list[str] = []
    labels = []
    for number, cells in lines:
        place = f"{path}, line {number}"
        if len(cells) == 1:
            raise UserError(f"{place}: '{cells[0]}' has no label. Separate columns by tabs alone or by spaces alone.")
        if len(cells) != width:
            raise UserError(f"{place}: expected {width} columns and found {len(cells)}. Correct or remove the line.")
        if is_conllu and cells[0] != str(len(words) + 1):
            if WORD_NUMBER.fullmatch(cells[0]) and not cells[0].isdigit():
                continue  # a range (3-4) repeats the words below it, and an empty node (8.1) is not in the text
            raise UserError(f"{place}: expected word {len(words) + 1} and found '{cells[0]}'. Check the lines above.")
        word, tag = cells[1 if numbered else 0], cells[3 if is_conllu else -1]
        if not word or not tag or (is_conllu and tag == "_"):
            raise UserError(f"{place}: the row has no {'label' if word else 'word'}. Fill it in.")
        words.append(word)
        labels.append(Label(tag, path, number))
    if not words:
        raise UserError(f"{path}, line {lines[0][0]}: the sentence has no words. Remove any blank line inside it.")
    return Row(tuple(words), tuple(labels))
