"""Counts the dev rows of each task that share a run of words with a corpus, whatever their case and punctuation."""

import argparse
import re
from collections.abc import Iterator

from isoflop.data.documents import read_documents
from isoflop.tasks.sources import load_task

Phrase = tuple[str, ...]


def phrases(text: str, length: int) -> Iterator[Phrase]:
    words = re.findall(r"\w+", text.lower())
    return zip(*(words[start:] for start in range(length)), strict=False)


def overlap(corpus: list[str], paths: list[str], length: int) -> dict[str, tuple[int, int, int]]:
    """For each task: its dev rows, those with a text of `length` words or more, and those with a phrase in `corpus`."""
    rows = {}
    for path in paths:
        loaded = load_task(path, for_training=False)
        inputs = [row for split in loaded.dev.values() for row in split.inputs]
        texts = [[" ".join(row)] for row in inputs] if loaded.kind == "tagging" else inputs
        rows[path] = [{phrase for text in row for phrase in phrases(text, length)} for row in texts]
    wanted = {phrase for each in rows.values() for row in each for phrase in row}
    found = {phrase for text in read_documents(corpus) for phrase in wanted.intersection(phrases(text, length))}
    return {
        path: (len(each), sum(map(bool, each)), sum(bool(row & found) for row in each)) for path, each in rows.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--corpus", nargs="+", required=True)
    parser.add_argument("--tasks", nargs="+", required=True)
    parser.add_argument("--words", type=int, default=8, help="in a run (default: 8)")
    arguments = parser.parse_args()
    for path, (rows, long, shared) in overlap(arguments.corpus, arguments.tasks, arguments.words).items():
        print(f"{path}: {shared:,} of {rows:,} rows overlap; {long:,} are long enough to")
