"""BPE for text without spaces, whose "words" are whole paragraphs and never come twice.

No merge joins two characters that stand together in no piece. Between such places lie short segments, which do recur.
"""

import itertools
import unicodedata
from array import array
from operator import attrgetter
from typing import Any

import numpy as np
import tokenizers

# Marked ids are uint32, with these bits set above the id.
SENTENCE_START, DOCUMENT_END = 1 << 30, 1 << 31
MARK = "\ud800"  # follows a sentence's first character; it is half a character, which no document holds
SPACE, TAB, UNSTEADY = "▁", "\t", "\x01"  # in normalised text, a tab stands for the mark
CHARACTERS, PAIR_BITS = 0x110000, 22

_id = attrgetter("id")


class SegmentEncoder(dict[str, bytes]):
    """Remembers each segment's marked ids, for the tokenizer that a tokenizer.json describes, if that `suits`."""

    def __init__(self, description: dict[str, Any], backend: tokenizers.Tokenizer) -> None:
        self._model, self._normalizer, pieces = backend.model, backend.normalizer, description["model"]["vocab"]
        self._normal, self._ids = np.zeros(CHARACTERS, "<u4"), np.full(CHARACTERS, -1, np.int32)  # by character
        letters = [piece for piece in pieces if len(piece) == 1 and piece > " "]
        self._ids[_codes("".join(letters))] = [pieces[letter] for letter in letters]
        codes, self._joined = _codes("\n".join(pieces)), np.zeros(1 << PAIR_BITS, bool)
        self._joined[_pairs(codes[:-1], codes[1:])] = True  # a clash of hashes only leaves out a cut

    @staticmethod
    def suits(description: dict[str, Any]) -> bool:
        """Whether it is a plain BPE with the steps that `isoflop tokenizer` gives one."""
        model, unusual = description["model"], ("dropout", "ignore_merges", "continuing_subword_prefix")
        metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True}
        return bool(
            model["type"] == "BPE"
            and model["unk_token"]
            and not any(model.get(name) for name in (*unusual, "end_of_word_suffix"))
            and all(token["special"] for token in description["added_tokens"])
            and (description["pre_tokenizer"] or {}).get("pretokenizers") == [{"type": "WhitespaceSplit"}, metaspace]
            and [step["type"] for step in (description["normalizer"] or {}).get("normalizers", [])]
            in (["NFKC"], ["NFKC", "Lowercase"])
        )

    def encode(self, words: list[str]) -> dict[str, bytes]:
        """The marked ids of those of the words that can be normalised a character at a time."""
        texts = {word: text for word in words if (text := word.lstrip(" \n"))}
        if not texts:
            return {}
        raw, firsts = _codes(" ".join(["", *texts.values()])), np.cumsum([0, *map(len, texts.values())])[:-1]
        for code in np.unique(raw[self._normal[raw] == 0]).tolist():
            self._normal[code] = ord(self._normalize(chr(code)))
        codes, firsts = self._normal[raw], firsts + np.arange(len(firsts))
        codes[firsts] = ord(SPACE)
        starts = self._segment_starts(codes)

        # Most segments are one known character. Only the others pass through Python.
        sizes, ids = np.diff(starts, append=len(codes)), self._ids[codes[starts]]
        longer = sizes > 1
        spaced = np.insert(codes[np.repeat(longer, sizes)], np.cumsum(sizes[longer])[:-1], ord(" "))
        found = list(map(self.__getitem__, spaced.tobytes().decode("utf-32-le").split(" ")))
        sizes[longer] = np.fromiter(map(len, found), int) // 4
        ids = np.repeat(ids, sizes).view(np.uint32)
        ids[np.repeat(longer, sizes)] = np.frombuffer(b"".join(found), np.uint32)

        places = 4 * (np.cumsum(sizes) - sizes)[np.searchsorted(starts, firsts)]
        data, unsteady = ids.tobytes(), np.logical_or.reduceat(codes == ord(UNSTEADY), firsts).tolist()
        each = zip(texts, itertools.pairwise([*places.tolist(), None]), unsteady, strict=True)
        return {word: data[start:end] for word, (start, end), is_left in each if not is_left}

    def _segment_starts(self, codes: np.ndarray) -> np.ndarray:
        """Never beside an unknown character, since those fuse, nor between a word and its space."""
        before = np.roll(np.where(codes == ord(TAB), np.roll(codes, 1), codes), 1)
        apart = (self._ids[before] >= 0) & (self._ids[codes] >= 0) & ~self._joined[_pairs(before, codes)]
        return np.flatnonzero(apart & (before != ord(SPACE)) | (codes == ord(SPACE)))

    def _normalize(self, character: str) -> str:
        """A steady character becomes one other, which never combines with the one before, as accents and jamo do."""
        if character == MARK:
            return TAB
        normal = self._normalizer.normalize_str(character)
        is_one = len(normal) == 1 and normal <= "\uffff" and normal != SPACE and not "\u1100" <= normal <= "\u11ff"
        return normal if is_one and unicodedata.category(normal)[0] in "LNPS" else UNSTEADY

    def __missing__(self, segment: str) -> bytes:
        tokens = self._model.tokenize(segment.replace(TAB, ""))
        ids = array("I", map(_id, tokens))
        for head in itertools.accumulate(segment.split(TAB)[:-1]) if TAB in segment else ():
            start = 0 if head[:-1] == SPACE else len(head[:-1].encode())
            ids[next(place for place, token in enumerate(tokens) if token.offsets[1] > start)] |= SENTENCE_START
        return self.setdefault(segment, ids.tobytes())


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ((first << 16) + second) * np.uint32(2654435761) >> 32 - PAIR_BITS
