"""What every task reader gives: rows with their labels as written, which remember where they were read."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from isoflop.errors import UserError
from isoflop.tasks.task import Kind, Split


@dataclass(frozen=True)
class Rows:
    inputs: list[tuple[str, ...]]
    labels: list  # for each row a text, or a list: of tags, references or answers
    place: Callable[[int, int], str]  # the file and line of a row's label, by its position in such a list

    def each_label(self) -> Iterator[str]:
        return chain.from_iterable(self.labels) if isinstance(self.labels[0], list) else iter(self.labels)

    def error(self, label: str, complaint: str) -> UserError:
        """Points at the first row that has the label."""
        lists = (written if isinstance(written, list) else [written] for written in self.labels)
        row, position = next((row, labels.index(label)) for row, labels in enumerate(lists) if label in labels)
        return UserError(f"{self.place(row, position)}: the label '{label[:60]}' {complaint}")


def hold_out(split: Split, kind: Kind, share: float, seed: int) -> tuple[Split, Split]:
    """Training and dev rows, each in the file's order. Which is which does not depend on that order.

    Copies of a text, a pair in either order and the questions on a passage stay together.
    Each class gives its share, but at least one text, and never its last.
    """

    def key(texts: Sequence[str]) -> bytes:
        texts = {"tagging": [" ".join(texts)], "question_answering": texts[1:]}.get(kind, texts)
        folded = sorted(" ".join(text.casefold().split()) for text in texts)
        return hashlib.blake2b("\n".join([str(seed), *folded]).encode(), digest_size=8).digest()

    # Sorted by their hashes, the groups are in a seeded random order.
    groups, group_of = np.unique(np.frombuffer(b"".join(map(key, split.inputs)), "<u8"), return_inverse=True)
    strata = np.zeros(len(groups), int)
    if kind == "classification":
        np.maximum.at(strata, group_of, split.targets)
    is_dev = np.zeros(len(groups), bool)
    for members in np.split(np.argsort(strata, kind="stable"), np.cumsum(np.bincount(strata))[:-1]):
        is_dev[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    return split.take(np.flatnonzero(~is_dev[group_of]).tolist()), split.take(np.flatnonzero(is_dev[group_of]).tolist())
