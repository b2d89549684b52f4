"""Transformers' scores for two fine-tuned checkpoints, to hold `isoflop evaluate` against. It uses nothing of isoflop.

python -m benchmarks.peer_scores sst2 SST-2/dev.tsv
python -m benchmarks.peer_scores squad dev-v1.1.json --rows 1000
"""

import argparse
import json
import re
import string
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"


def run(model: torch.nn.Module, rows: list[list[int]], batch: int) -> list[list[np.ndarray]]:
    """Each row's outputs, from batches sorted by length and padded to their longest row."""
    order, results, started = np.argsort([len(row) for row in rows]), {}, time.process_time()
    for indices in np.split(order, range(batch, len(order), batch)):
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[index]) for index in indices], batch_first=True)
        with torch.inference_mode():
            outputs = model(tokens, attention_mask=tokens > 0, return_dict=False)
        results |= {index: [output[slot].numpy() for output in outputs] for slot, index in enumerate(indices)}
    print(f"{len(rows)} inputs in {time.process_time() - started:.1f} CPU-seconds")
    return [results[index] for index in range(len(rows))]


def sst2(path: Path) -> dict[str, int]:
    texts, labels = zip(*(line.split("\t") for line in path.read_text().splitlines()[1:]), strict=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2)
    outputs = run(model, transformers.AutoTokenizer.from_pretrained(SST2)(list(texts))["input_ids"], batch=32)
    right = sum(int(logits.argmax() == int(label)) for (logits,), label in zip(outputs, labels, strict=True))
    return {"right": right, "rows": len(labels)}


def answers(name: str, pairs: list[tuple[str, str]], length: int = 384, stride: int = 128) -> list[str]:
    """As Transformers' run_qa.py: the best span of 30 tokens at most, from each window's 20 best starts and ends."""
    windows = transformers.AutoTokenizer.from_pretrained(name)(
        [question.lstrip() for question, _ in pairs],
        [passage for _, passage in pairs],
        truncation="only_second",
        max_length=length,
        stride=stride,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    outputs = run(transformers.AutoModelForQuestionAnswering.from_pretrained(name), windows["input_ids"], batch=8)
    spans: list[list[tuple[float, str]]] = [[(-np.inf, "")] for _ in pairs]
    for index, (starts, ends) in enumerate(outputs):
        row, offsets = windows["overflow_to_sample_mapping"][index], windows["offset_mapping"][index]
        inside = {place for place, text in enumerate(windows.sequence_ids(index)) if text == 1}
        spans[row] += [
            (starts[first] + ends[last], pairs[row][1][offsets[first][0] : offsets[last][1]])
            for first in inside & {*np.argsort(-starts)[:20]}
            for last in inside & {*np.argsort(-ends)[:20]}
            if 0 <= last - first < 30
        ]
    return [max(found)[1] for found in spans]


def squad(path: Path, rows: int | None) -> dict[str, float]:
    passages = [passage for article in json.loads(path.read_text())["data"] for passage in article["paragraphs"]]
    every = [(question, passage["context"]) for passage in passages for question in passage["qas"]]
    chosen = [every[row] for row in sorted(np.random.default_rng(0).permutation(len(every))[:rows])]  # as max_dev_rows
    found = answers(SQUAD, [(question["question"], passage) for question, passage in chosen])

    def words(text: str) -> list[str]:
        return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()

    def scores(ours: list[str], true: list[str]) -> tuple[bool, float]:
        return ours == true, 2 * (Counter(ours) & Counter(true)).total() / max(1, len(ours) + len(true))

    best = [
        np.max([scores(words(text), words(answer["text"])) for answer in question["answers"]], axis=0)
        for text, (question, _) in zip(found, chosen, strict=True)
    ]
    return dict(zip(("exact_match", "f1"), np.mean(best, axis=0).tolist(), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("sst2", "squad"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int)
    options = parser.parse_args()
    print(sst2(options.file) if options.task == "sst2" else squad(options.file, options.rows))
