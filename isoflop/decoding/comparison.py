"""The four strategies on the same prompts, with figures for how each repeats itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from isoflop.decoding.generation import check_prompts, generate
from isoflop.decoding.settings import STRATEGIES, split_by_strategy
from isoflop.pretrained import Model
from isoflop.settings import require

TRIES = 4


@dataclass(frozen=True)
class Outcome:
    strategy: str
    texts: list[str]  # one for each prompt
    repetition: float  # the share of a text's token triples that came earlier in it
    diversity: float  # the share of distinct token pairs in TRIES texts for one prompt, or distinct-2


def compare_strategies(model: Model, prompts: str | Sequence[str], **settings: Any) -> list[Outcome]:
    """Each strategy takes those of the `settings` that apply to it. Figures are means over the prompts."""
    texts, outcomes = check_prompts(prompts), []
    require(texts, "There is no prompt to compare the strategies on. Give one or more.")
    for strategy, own in split_by_strategy(settings).items():
        draws = TRIES if "temperature" in STRATEGIES[strategy] else 1  # the others always give the same text
        generations = generate(model, texts * draws, **own)
        ids = [generation.ids for generation in generations] * (TRIES // draws)
        repetition = fmean(1 - distinct_share([each], 3) for each in ids)
        diversity = fmean(distinct_share(ids[number :: len(texts)], 2) for number in range(len(texts)))
        outcomes.append(Outcome(strategy, [each.text for each in generations[: len(texts)]], repetition, diversity))
    return outcomes


def distinct_share(texts: Sequence[Sequence[int]], size: int) -> float:
    """Of the texts' runs of `size` tokens. A shorter text is one run."""
    runs = [tuple(ids[start : start + size]) for ids in texts for start in range(max(len(ids) - size + 1, 1))]
    return len(set(runs)) / len(runs)
