import itertools
import random

import pytest

from isoflop.data import sentences
from isoflop.data.sentences import passages, sentence_starts


@pytest.mark.parametrize(
    "expected",
    [
        ["One. ", "Two? ", "Three!"],
        ["lower case. ", "it works too"],
        ["Mr. J. R. Smith paid 3.50, e.g. in the U.S. today. ", "Then he left."],
        ['"Stop!" she said. ', '"Why?" ', "He didn't. ", "Ever."],
        ["Title\n", "A line that is\nwrapped.\n\n", "Next"],
        ["Wait... ", "What?! ", "No"],
        ["他来了。", "「好！」", "走吧。"],
    ],
)
def test_sentence_starts(expected):
    assert sentence_starts("".join(expected)) == list(itertools.accumulate(map(len, expected[:-1])))


def test_passages_are_bounded_and_join_up(monkeypatch):
    monkeypatch.setattr(sentences, "PASSAGE", 5)
    monkeypatch.setattr(sentences, "LONGEST_PASSAGE", 20)
    generator = random.Random(0)
    for _ in range(200):
        text = "".join(generator.choices("abc字. \n", k=100))
        assert "".join(passages(text)) == text
        assert max(map(len, passages(text))) <= 21
