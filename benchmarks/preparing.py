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

from isoflop.data.documents import read_documents
from isoflop.data.store import prepare
from isoflop.data.tokenizer import load_tokenizer

BATCH = 1_000  # documents


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """On the clock, and on the processors, with those of helper processes."""
    clock, processors = time.perf_counter(), sum(os.times()[:4])
    work()
    return time.perf_counter() - clock, sum(os.times()[:4]) - processors


def compare(paths: list[str], source: str, repeats: int) -> dict[str, object]:
    tokenizer, documents = load_tokenizer(source), list(read_documents(paths))
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save(scratch)
        backend = tokenizers.Tokenizer.from_file(str(Path(scratch) / "tokenizer.json"))

        def bare() -> None:
            for start in range(0, len(documents), BATCH):
                backend.encode_batch_fast(documents[start : start + BATCH], add_special_tokens=False)

        def whole() -> None:
            prepare(paths, tokenizer, tempfile.mkdtemp(dir=scratch))

        rounds = [(seconds(bare), seconds(whole)) for _ in range(repeats)]
    ratios = sorted(round(theirs[0] / ours[0], 2) for theirs, ours in rounds)
    return {
        "megabytes": round(sum(len(document.encode()) for document in documents) / 1e6, 1),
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
