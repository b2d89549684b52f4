"""Extractive question answering: SQuAD's JSON as rows, and each answer's place in its passage."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isoflop.errors import UserError

NOWHERE = -1  # the start of an answer that its passage does not hold


def is_squad(value: Any) -> bool:
    articles = value.get("data") if isinstance(value, dict) else None
    return isinstance(articles, list) and any(isinstance(item, dict) and "paragraphs" in item for item in articles)


def questions(path: Path, squad: dict[str, Any]) -> Iterator[dict[str, Any]]:
    try:
        for article in squad["data"]:
            for paragraph in article["paragraphs"]:
                for asked in paragraph["qas"]:
                    row = {"id": asked.get("id"), "question": asked["question"], "context": paragraph["context"]}
                    yield row | ({"answers": asked["answers"]} if "answers" in asked else {})
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not whole SQuAD JSON ({error!r}). "
            "Each article needs 'paragraphs', each of those 'context' and 'qas', and each of those a 'question'."
        ) from error


def answers(cell: Any, passage: str, start: Any = None) -> list[tuple[int, str]]:
    """Reads SQuAD's list of objects, the Hub's object of lists, or plain texts."""
    if isinstance(cell, dict):
        texts, starts = _listed(cell.get("text")), _listed(cell.get("answer_start"))
        cell = [{"text": text, "answer_start": [*starts[index:], 0][0]} for index, text in enumerate(texts)]
    written = (item if isinstance(item, dict) else {"text": item, "answer_start": start} for item in _listed(cell))
    given = [(item.get("answer_start"), str(item["text"]).strip()) for item in written if item.get("text") is not None]
    offsets = [(str(near).removesuffix(".0"), text) for near, text in given if text]  # pandas writes 12 as 12.0
    return [(_locate(text, passage, int(near) if near.isdecimal() else 0), text) for near, text in offsets]


def _listed(value: Any) -> list:
    return value if isinstance(value, list) else [value]


def _locate(answer: str, passage: str, near: int) -> int:
    """Offsets slip where a tool counted bytes or line ends differently, so the nearest occurrence is meant."""
    if passage.startswith(answer, near):
        return near
    starts = [match.start() for match in re.finditer(re.escape(answer), passage)]

    def is_inside_word(start: int) -> bool:
        return passage[start - 1 : start].isalnum() or passage[start + len(answer) :][:1].isalnum()

    return min(starts, key=lambda start: (is_inside_word(start), abs(start - near)), default=NOWHERE)
