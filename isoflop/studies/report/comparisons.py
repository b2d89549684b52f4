"""Which differences are tested, and the sentence that sums them up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

from isoflop.studies.manifest import CONTROL, format_flops
from isoflop.studies.results import Group, Results
from isoflop.studies.statistics import ALPHA, Estimate, holm, paired_difference


@dataclass(frozen=True)
class Comparison:
    first: Group
    second: Group
    difference: Estimate | None  # first - second; None until a seed has both scores
    adjusted_p: float | None  # None with fewer than two such seeds

    @property
    def winner(self) -> str | None:
        if self.difference is None or self.adjusted_p is None or self.adjusted_p >= ALPHA:
            return None
        return self.first.arm if self.difference.mean > 0 else self.second.arm

    def lead(self, arm: str) -> float:
        """How far `arm` is ahead in this comparison; 0 if it takes no part."""
        sign = (arm == self.first.arm) - (arm == self.second.arm)
        return sign * self.difference.mean if self.difference else 0.0

    def rival(self, arm: str) -> str:
        return self.second.arm if arm == self.first.arm else self.first.arm


def between_arms(results: Results) -> list[Comparison]:
    pairs = [(first, second) for first, second in combinations(results.pretrained, 2) if first.budget == second.budget]
    return _compare(results, pairs)


def against_control(results: Results) -> list[Comparison]:
    control = results.control
    return _compare(results, [(group, control) for group in results.pretrained] if control else [])


def _compare(results: Results, pairs: Sequence[tuple[Group, Group]]) -> list[Comparison]:
    tasks = results.manifest.tasks
    differences = [paired_difference(first.scores(tasks), second.scores(tasks)) for first, second in pairs]
    p_values = [difference.p_value if difference else None for difference in differences]
    # A pair that cannot be tested yet still counts, so that an early report is no more lenient than the last.
    adjusted = holm([1.0 if p_value is None else p_value for p_value in p_values])
    return [
        Comparison(*pair, difference, None if p_value is None else adjusted_p)
        for pair, difference, p_value, adjusted_p in zip(pairs, differences, p_values, adjusted, strict=True)
    ]


def verdict(results: Results) -> str:
    """One sentence on the arms against each other or, if there is only one, on that arm against the control."""
    comparisons = between_arms(results) or against_control(results)
    tested = [comparison for comparison in comparisons if comparison.adjusted_p is not None]
    if not results.manifest.tasks:
        sentence = "no verdict: the study has no tasks, and only downstream scores compare objectives"
    elif not comparisons:
        sentence = "no verdict: the study has nothing to compare"
    elif not any(comparison.difference for comparison in comparisons):
        sentence = "no verdict: no seed has a score on both sides of a comparison"
    elif not tested:
        sentence = "no verdict: one seed gives no interval, so run at least two"
    else:
        sentence = _findings(tested)
    return f"{sentence[0].upper()}{sentence[1:]}{_caveat(results)}."


def _findings(tested: Sequence[Comparison]) -> str:
    """A clause for each outcome, largest budget first, so that a reversal at a smaller budget is never hidden."""
    by_budget, by_outcome = defaultdict(list), defaultdict(list)
    for comparison in tested:
        by_budget[comparison.first.budget].append(comparison)
    for budget in sorted(by_budget, reverse=True):
        by_outcome[_outcome(by_budget[budget])].append(budget)
    clauses = []
    for outcome, budgets in by_outcome.items():
        largest = by_budget[budgets[0]]
        where = f"at {format_flops(budgets[0])}, " if len(budgets) > 1 else ""
        evidence = f" ({where}{_evidence(largest[0])})" if len(largest) == 1 else ""
        clauses.append(f"at {listing(map(format_flops, reversed(budgets)))} FLOPs, {outcome}{evidence}")
    return "; ".join(clauses)


def _outcome(comparisons: Sequence[Comparison]) -> str:
    winners = [comparison.winner for comparison in comparisons if comparison.winner]
    if not winners:
        arms = dict.fromkeys(group.arm for pair in comparisons for group in (pair.first, pair.second))
        return f"no difference was shown between {_names(arms)}"
    leader = max(winners, key=lambda arm: sum(pair.lead(arm) for pair in comparisons))
    own = [pair for pair in comparisons if leader in (pair.first.arm, pair.second.arm)]
    outcome = f"{_names([leader])} beats {_names(pair.rival(leader) for pair in own if pair.winner == leader)}"
    if level := [pair.rival(leader) for pair in own if pair.winner is None]:
        outcome += f", but no difference was shown between it and {_names(level, 'or')}"
    return outcome


def _evidence(comparison: Comparison) -> str:
    difference = comparison.difference
    assert difference is not None and difference.margin is not None
    gap = comparison.lead(comparison.winner or comparison.first.arm)
    low, high = gap - difference.margin, gap + difference.margin
    evidence = f"{100 * gap:+.1f} points, 95% interval {100 * low:+.1f} to {100 * high:+.1f}, {difference.n} seeds"
    if comparison.winner:
        return evidence
    correction = "" if low <= 0 <= high else f", but p = {comparison.adjusted_p:.2g} after Holm's correction"
    return f"{comparison.first.arm} − {comparison.second.arm} = {evidence}{correction}"


def _caveat(results: Results) -> str:
    states = Counter(state for _, _, state in results.shortfalls())
    counts = {
        "diverged": states["diverged"],
        "gave no score": states["unscored"],
        "had not finished": states["pending"] + states["running"] + states["interrupted"],
    }
    parts = [f"{plural(count, 'run')} {what}" for what, count in counts.items() if count]
    return f"; {listing(parts)}" if parts else ""


def _names(arms: Iterable[str], conjunction: str = "and") -> str:
    names = ["the control" if arm == CONTROL else arm for arm in arms]
    return listing(names, conjunction) if len(names) <= 3 else plural(len(names), "arm")  # the table names them


def listing(items: Iterable[str], conjunction: str = "and") -> str:
    words = list(items)
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
