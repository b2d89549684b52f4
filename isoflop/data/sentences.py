"""Where text can be cut: between sentences, and between words."""

import re
from collections.abc import Iterator

_ABBREVIATIONS = ("[A-Za-z]", "Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "Jr", "No", "Fig", "vs", "al", "ca", "bzw")
_NOT_ABBREVIATED = "".join(rf"(?<!(?<![\w'’]){word}\.)" for word in _ABBREVIATIONS)
# The leading class lets `re` skip quickly to the candidates; the look-behinds then tell them apart.
_SENTENCE_END = re.compile(
    rf"""[.!?。！？\n] (?:
        (?<=[.!?]) {_NOT_ABBREVIATED} (?: \s++ | ["'”’»)\]]++ \s++ (?![a-z]) )  # not in: "Stop!" she said
      | (?<=[。！？]) [。！？」』”’）]*+ \s*+
      | (?<=\n) \s*+ (?![a-z])                                                  # not in wrapped lines
    ) (?=[^.!?])""",
    re.VERBOSE,
)
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
PASSAGE = 2_000  # characters
LONGEST_PASSAGE = 50_000


def sentence_starts(text: str) -> list[int]:
    """Where each sentence but the first begins."""
    return [match.end() for match in _SENTENCE_END.finditer(text)]


def passages(text: str, space: str = " ") -> Iterator[str]:
    """Cuts text into parts of a few thousand characters, so that a long document is tokenised in parallel.

    Each cut is at a space between two words, which changes no token and hides no sentence's start; `space` takes
    that space's place at the start of the next part. Only text with no such space for a long way is cut elsewhere.
    """
    start, lead = 0, ""
    while start < len(text):
        gap = _BETWEEN_WORDS.search(text, start + PASSAGE, start + LONGEST_PASSAGE)
        end = gap.start() if gap else start + LONGEST_PASSAGE
        yield lead + text[start:end]
        start, lead = (gap.end(), space) if gap else (end, "")
