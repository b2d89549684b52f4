"""Trains each objective briefly on a corpus, and sets its validation loss beside that of a guess that ignores context.

python -m benchmarks.objectives STORE OUT [NAME...]
"""

import argparse
import math
from pathlib import Path

import numpy as np

import isoflop
from isoflop.data.store import TokenStore, open_store
from isoflop.objectives.base import Objective
from isoflop.objectives.catalog import OBJECTIVES
from isoflop.objectives.rtd import GeneratorObjective
from isoflop.objectives.span_corruption import SpanCorruption

BUDGET = 1.5e12
OPTIMIZER = {"optimizer.learning_rate": 6e-3, "optimizer.muon_ratio": 2.5, "optimizer.weight_decay": 0.01}
# Telling two texts apart takes segment embeddings, which the modern presets lack. A row has one label,
# so many short rows teach it sooner.
PAIRS = {"model.segments": 2, "budget": 4e12, "length": 32, "batch": 128}
WEAK = {"objective.generator_width": 0.25}
STUDENT = {"model.layers": 1, "budget": None, "steps": 300}
SMALLER = {"model.width": 96, "model.heads": 3, "model.layers": 2, "model.feed_forward_width": 192}
# Name: (model, objective, settings). The students come after `mlm`, which teaches one of them.
RUNS = {
    "mlm": ("modern-micro", "mlm", {"budget": 3e12}),
    "student-distilled": ("modern-micro", "distillation", STUDENT),
    "student-mlm": ("modern-micro", "mlm", STUDENT),
    "rtd": ("modern-micro", "rtd", {}),
    "rtd-30": ("modern-micro", "rtd", {**WEAK, "objective.mask_rate": 0.3}),
    "rtd-50": ("modern-micro", "rtd", {**WEAK, "objective.mask_rate": 0.5}),
    "rtd-disentangled": ("modern-micro", "rtd", {"objective.sharing": "disentangled", "budget": 3e12}),
    "electra_15": ("modern-micro", "electra_15", {}),
    "replace_mlm": ("modern-micro", "replace_mlm", {}),
    "all_tokens_mlm": ("modern-micro", "all_tokens_mlm", {"budget": 3e12}),
    "causal_lm": ("llama-tiny", "causal_lm", {**SMALLER, "model.key_value_heads": 1}),
    "span_corruption": ("t5-tiny", "span_corruption", {**SMALLER, "model.head_width": 32, "budget": 6e12}),
    "mlm_nsp": ("modern-micro", "mlm_nsp", PAIRS),
    "mlm_sop": ("modern-micro", "mlm_sop", {**PAIRS, "budget": 6e12}),
}


def as_published(name: str) -> Objective:
    """With its paper's settings in place of the preset's, but for a generator of half the width."""
    kind = OBJECTIVES[name]
    return kind(generator_width=0.5) if issubclass(kind, GeneratorObjective) else kind()


def word_frequency_loss(store: TokenStore) -> float:
    counts = np.bincount(store.split("train").tokens, minlength=store.tokenizer.size) + 1.0
    tokens = store.split("validation").tokens
    return float(-np.log(counts / counts.sum())[tokens[~np.isin(tokens, store.tokenizer.special.all)]].mean())


def entropy(share: float) -> float:
    return -share * math.log(share) - (1 - share) * math.log(1 - share)


def baselines(objective: str, metrics: dict[str, float], words: float) -> dict[str, float]:
    """For each loss term, the loss of word frequencies, or of the best constant guess."""
    guesses = {"mlm_loss": words, "lm_loss": words, "pair_loss": math.log(2)}
    if "replaced" in metrics:
        judged = 0.15 * 62 / 64 if objective == "electra_15" else 1
        guesses["rtd_loss"] = entropy(metrics["replaced"] / judged)
    if objective == "all_tokens_mlm":  # the guess may copy its input too
        guesses["lm_loss"] = guesses["rtd_loss"] + metrics["replaced"] * words
    if objective == "span_corruption":  # the guess gets sentinels and the end token for nothing
        _, hidden, spans = SpanCorruption()._counts(SpanCorruption().examples(64).length)
        guesses["lm_loss"] *= hidden / (hidden + spans + 1)
    return {name: guess for name, guess in guesses.items() if name in metrics}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    options = parser.parse_args()
    words = word_frequency_loss(open_store(options.store))
    for name in options.names:
        model, objective, settings = RUNS[name]
        teacher = {"objective.teacher": str(options.out / "mlm")} if objective == "distillation" else {}
        overrides = {"budget": BUDGET, "validations": 1, "validation_batches": 40}
        overrides |= (OPTIMIZER if model == "modern-micro" else {}) | settings | teacher
        result = isoflop.pretrain(model, as_published(objective), options.store, options.out / name, overrides)
        metrics = result["metrics"]
        terms = [
            f"{term} {metrics[term]:.3f} (guess {guess:.3f})"
            for term, guess in baselines(objective, metrics, words).items()
        ]
        terms += [f"{key} {value:.3f}" for key, value in metrics.items() if key.endswith("recall")]
        print(f"{name}: {result['steps']} steps, {result['flops']:.2g} FLOPs; {', '.join(terms)}", flush=True)


if __name__ == "__main__":
    main()
