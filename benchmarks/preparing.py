"""Times `prepare` beside the bare tokenizer's batch call on the same documents, which are already in memory for it.

python -m benchmarks.preparing corpus/ --tokenizer google-bert/bert-base-uncased
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers

from benchmarks.contender import Side, Variant
from benchmarks.works import Work
from isoflop.data.documents import Paths, read_documents
from isoflop.data.store import prepare
from isoflop.data.tokenizer import load_tokenizer

BATCH = 1_000  # documents


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """On the clock, and on the processors, with those of helper processes."""
    clock, processors = time.perf_counter(), sum(os.times()[:4])
    work()
    return time.perf_counter() - clock, sum(os.times()[:4]) - processors


def calls(paths: Paths, source: str | Path, scratch: Path) -> tuple[Callable[[], int], Callable[[], int]]:
    """The bare batch call, and `prepare`."""
    tokenizer, documents = load_tokenizer(source), list(read_documents(paths))
    tokenizer.save(saved := tempfile.mkdtemp(dir=scratch))
    backend = tokenizers.Tokenizer.from_file(f"{saved}/tokenizer.json")

    def bare() -> int:
        batches = (documents[start : start + BATCH] for start in range(0, len(documents), BATCH))
        return sum(len(backend.encode_batch_fast(batch, add_special_tokens=False)) for batch in batches)

    return bare, lambda: prepare(paths, tokenizer, tempfile.mkdtemp(dir=scratch)).tokens("train")


def preparing(work: Work, variant: Variant, folder: Path) -> Side:
    """The row of `side_by_side`, on made-up text."""
    bare, whole = calls([folder / "corpus.txt"], folder / "tokenizer", folder)
    return Side(bare if variant.bare else whole, f"tokenizers {tokenizers.__version__}", parameters=0, dtype="")


def compare(paths: list[str], source: str, repeats: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        bare, whole = calls(paths, source, Path(scratch))
        rounds = [(seconds(bare), seconds(whole)) for _ in range(repeats)]
    ratios = sorted(round(theirs[0] / ours[0], 2) for theirs, ours in rounds)
    return {
        "megabytes": round(sum(len(document.encode()) for document in read_documents(paths)) / 1e6, 1),
        "bare_seconds": round(statistics.median(theirs[0] for theirs, _ in rounds), 2),
        "prepare_seconds": round(statistics.median(ours[0] for _, ours in rounds), 2),
        "ratio": statistics.median(ratios),
        "spread": [ratios[0], ratios[-1]],
        "bare_cpu_seconds": round(statistics.median(theirs[1] for theirs, _ in rounds), 2),
        "prepare_cpu_seconds": round(statistics.median(ours[1] for _, ours in rounds), 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(json.dumps(compare(options.paths, options.tokenizer, options.repeats)))
