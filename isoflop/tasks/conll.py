"""Tagged words from CoNLL-U and CoNLL files: one word a line, and a blank line after each sentence."""

import re
from collections import Counter
from itertools import groupby
from pathlib import Path

from isoflop.errors import UserError
from isoflop.tasks.delimited import SURE, find_header
from isoflop.tasks.description import TaskSource
from isoflop.tasks.folders import CONLL, CONLL_2003, TABLES
from isoflop.tasks.lines import each_line, read_text, suffix
from isoflop.tasks.rows import Rows

WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
HEADER = re.compile(r"(word|token|form)s? (\w*tag|label|ner|pos|upos)s?", re.IGNORECASE)
CONLLU_COLUMNS = 10

Line = tuple[int, list[str]]  # a line's number and its cells


def is_conll(path: Path, source: TaskSource, needs_gaps: bool = False) -> bool:
    """Whether a `.txt` or `.tsv` file has no header, and lines of one shape that begin with a lone word.

    With `needs_gaps`, and in a `.tsv` file, lines of several cells are CoNLL only if blank ones group them.
    """
    if suffix(path) in CONLL + CONLL_2003:
        return True
    if source.text or source.label or suffix(path) in TABLES[1:] or source.kind not in (None, "tagging"):
        return False
    start = read_text(path, source.encoding)[:100_000].strip() + "\n"
    lines = [cells for _, cells in _lines(path, start)]
    filled = list(filter(None, lines))
    widths = Counter(len(cells) for cells in filled if not any(" " in cell for cell in cells[:2]))
    is_table = suffix(path) == ".tsv" and source.kind is None
    if (is_table and (all(lines) or not filled)) or (needs_gaps and all(lines) and set(widths) != {1}):
        return False
    is_regular = max(widths.values(), default=0) >= 0.6 * len(filled)
    return is_regular and find_header(start).evidence < SURE


def read_sentences(path: Path, encoding: str | None, tagged: bool = True) -> Rows:
    """Words with their UPOS tags (CoNLL-U) or with the tags of the last column (CoNLL)."""
    lines = _lines(path, read_text(path, encoding))
    filled = [cells for _, cells in lines if cells]
    if not filled:
        raise UserError(f"{path} has no sentences. Every split needs at least one.")
    # The shape is the majority's, so that a message points at the odd line even when that comes first.
    width = Counter(map(len, filled)).most_common(1)[0][0]
    numbered = width > 2 and sum(bool(WORD_NUMBER.fullmatch(cells[0])) for cells in filled) > len(filled) / 2
    if suffix(path) == ".conllu":
        width, numbered = CONLLU_COLUMNS, True
    blocks = groupby(lines, key=lambda line: bool(line[1]))
    sentences = [_sentence(path, list(block), width, numbered, tagged) for has_cells, block in blocks if has_cells]
    words, tags, numbers = map(list, zip(*sentences, strict=True))
    rows = Rows(words, tags, lambda row, word: f"{path}, line {numbers[row][word]}")
    if HEADER.fullmatch(f"{words[0][0]} {tags[0][0]}"):
        raise rows.error(tags[0][0], "looks like a column's name. CoNLL files have no header: remove the line.")
    return rows


def _lines(path: Path, text: str) -> list[Line]:
    """Every line but the comments. Those that end a sentence have no cells."""
    texts = [line.rstrip().lstrip(" ") for line in each_line(text)]
    tabbed, is_conllu = any("\t" in line for line in texts), suffix(path) == ".conllu"
    gap = re.compile(r" *\t *" if tabbed else " +")
    lines: list[Line] = []
    for number, line in enumerate(texts, 1):
        if not line or line.startswith("-DOCSTART-"):
            lines.append((number, []))
        # Outside CoNLL-U, '#' and '#hashtag' are words, so a comment is only what cannot be a word with its tag.
        elif not (line.startswith("#") if is_conllu else line.startswith("# ") and (tabbed or " = " in line)):
            lines.append((number, gap.split(line)))
    return lines


def _sentence(
    path: Path, lines: list[Line], width: int, numbered: bool, tagged: bool
) -> tuple[tuple[str, ...], list[str], list[int]]:
    """The words, their tags and their lines."""
    is_conllu = numbered and width == CONLLU_COLUMNS
    words: list[str] = []
    tags, numbers = [], []
    for number, cells in lines:
        place = f"{path}, line {number}"
        if len(cells) == 1 and tagged:
            raise UserError(f"{place}: '{cells[0]}' has no label. Separate columns by tabs alone or by spaces alone.")
        if len(cells) != width:
            raise UserError(f"{place}: expected {width} columns and found {len(cells)}. Correct or remove the line.")
        if is_conllu and cells[0] != str(len(words) + 1):
            if WORD_NUMBER.fullmatch(cells[0]) and not cells[0].isdigit():
                continue  # a range (3-4) repeats the words below it, and an empty node (8.1) is not in the text
            raise UserError(f"{place}: expected word {len(words) + 1} and found '{cells[0]}'. Check the lines above.")
        word, tag = cells[1 if numbered else 0], cells[3 if is_conllu else -1]
        if not word or (tagged and (not tag or (is_conllu and tag == "_"))):
            raise UserError(f"{place}: the row has no {'label' if word else 'word'}. Fill it in.")
        words.append(word)
        tags.append(tag)
        numbers.append(number)
    if not words:
        raise UserError(f"{path}, line {lines[0][0]}: the sentence has no words. Remove any blank line inside it.")
    return tuple(words), tags, numbers
