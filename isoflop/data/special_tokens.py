"""The ids that objectives need to know, apart from any tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SpecialTokens:
    """A tokenizer's special ids; None where it has no such token."""

    vocabulary_size: int
    pad: int  # `end` when the tokenizer has no padding token
    start: int | None  # [CLS], <s> or the beginning of a sequence
    end: int  # [SEP], </s> or the end of a sequence
    mask: int | None
    sentinels: tuple[int, ...]  # <extra_id_0>, <extra_id_1>, ... in that order
    all: tuple[int, ...]  # every special id, sorted, the unknown token included
