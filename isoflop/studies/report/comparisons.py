"""Which differences are tested, and the sentence that sums them up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

from isoflop.studies.manifest import CONTROL, format_flops
from isoflop.studies.report.series import all_series, best_group, leading_keys
from isoflop.studies.results import UNFINISHED, Group, Results
from isoflop.studies.statistics import ALPHA, Estimate, holm, paired_difference

SIZE_KEYS = ("model", "model.width", "model.layers", "model.feed_forward_width")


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
        return self.first.name if self.difference.mean > 0 else self.second.name

    def lead(self, arm: str) -> float:
        """How far `arm` is ahead in this comparison; 0 if it takes no part."""
        sign = (arm == self.first.name) - (arm == self.second.name)
        return sign * self.difference.mean if self.difference else 0.0

    def rival(self, arm: str) -> str:
        return self.second.name if arm == self.first.name else self.first.name


def between_arms(results: Results) -> list[Comparison]:
    """Each pair of arms, at each budget and each point of the sweep."""
    pairs = [
        (first, second)
        for budget in results.budgets
        for first, second in combinations([group for group in results.pretrained if group.budget == budget], 2)
        if first.arm != second.arm and all(second.swept.get(key, value) == value for key, value in first.swept.items())
    ]
    return _compare(results, pairs)


def against_control(results: Results) -> list[Comparison]:
    controlled = [group for group in results.pretrained if group.plan.control in results.controls]
    return _compare(results, [(group, results.controls[group.plan.control]) for group in controlled])


def between_values(results: Results) -> list[Comparison]:
    """Each value of a swept setting against its first, with all else the same."""
    series = [list(each.groups.values()) for key in results.swept for each in all_series(results, key)]
    return _compare(results, list(dict.fromkeys((group, first) for first, *others in series for group in others)))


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
    """One sentence on the arms against each other. A lone arm is judged on its sweep, or else against the control."""
    comparisons = (
        between_arms(results)
        or [pair for pair in between_values(results) if 0 < pair.first.budget == pair.second.budget]
        or against_control(results)
    )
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
    swept = any(group.swept for pair in comparisons for group in (pair.first, pair.second))
    if swept and len(comparisons) > 1 and comparisons[0].first.arm != comparisons[0].second.arm:
        return _tally(comparisons)
    names = partial(_names, noun="sweep point" if swept else "arm")
    leads: dict[str, float] = defaultdict(float)
    for pair in comparisons:
        for name in (pair.first.name, pair.second.name):
            leads[name] += pair.lead(name)
    winners = [comparison.winner for comparison in comparisons if comparison.winner]
    if not winners:
        return f"no difference was shown between {names(leads)}"
    leader = max(winners, key=leads.__getitem__)
    own = [pair for pair in comparisons if leader in (pair.first.name, pair.second.name)]
    outcome = f"{names([leader])} beats {names(pair.rival(leader) for pair in own if pair.winner == leader)}"
    if level := [pair.rival(leader) for pair in own if pair.winner is None]:
        outcome += f", but no difference was shown between it and {names(level, 'or')}"
    return outcome


def _tally(comparisons: Sequence[Comparison]) -> str:
    """Counts each arm's wins over the points of the sweep, so that a reversal at one of them is never hidden."""
    met = Counter(frozenset((pair.first.arm, pair.second.arm)) for pair in comparisons)
    wins = Counter(
        (pair.first.arm, pair.second.arm)[:: 1 if pair.winner == pair.first.name else -1]
        for pair in comparisons
        if pair.winner
    )
    if not wins:
        arms = dict.fromkeys(group.arm for pair in comparisons for group in (pair.first, pair.second))
        return f"no difference was shown between {_names(arms)} at any point of the sweep"
    return listing(
        f"{_names(arms[:1])} beats {_names(arms[1:])} at {count} of {plural(met[frozenset(arms)], 'sweep point')}"
        for arms, count in wins.most_common()
    )


def _evidence(comparison: Comparison) -> str:
    difference = comparison.difference
    assert difference is not None and difference.margin is not None
    gap = comparison.lead(comparison.winner or comparison.first.name)
    low, high = gap - difference.margin, gap + difference.margin
    evidence = f"{100 * gap:+z.1f} points, 95% interval {100 * low:+.1f} to {100 * high:+.1f}, {difference.n} seeds"
    if comparison.winner:
        return evidence
    correction = "" if low <= 0 <= high else f", but p = {comparison.adjusted_p:.2g} after Holm's correction"
    names = ("the first", "the second") if comparison.first.swept else (comparison.first.name, comparison.second.name)
    return f"{' − '.join(names)} = {evidence}{correction}"


def _caveat(results: Results) -> str:
    states = Counter(state for _, _, state in results.shortfalls())
    counts = {
        "diverged": states["diverged"],
        "gave no score": states["unscored"],
        "had not finished": sum(states[state] for state in UNFINISHED),
    }
    parts = [f"{plural(count, 'run')} {what}" for what, count in counts.items() if count]
    searches = results.manifest.searches.values()
    if edges := sum(bool(search.winner and search.edges(search.winner)) for search in searches):
        parts.append(f"{edges} of {len(searches)} tuning winners {'lies' if edges == 1 else 'lie'} at the grid's edge")
    sized = [key for key in leading_keys(results) if key in SIZE_KEYS]
    bests = [best_group(results, key, series) for key in sized for series in all_series(results, key)]
    if budgets := sorted({best.budget for best, at_edge in bests if best and at_edge}):
        parts.append(f"the best size at {listing(map(format_flops, budgets))} FLOPs lies at the sweep's edge")
    return f"; {listing(parts)}" if parts else ""


def _names(arms: Iterable[str], conjunction: str = "and", noun: str = "arm") -> str:
    names = ["the control" if arm == CONTROL else arm for arm in arms]
    return listing(names, conjunction) if len(names) <= 3 else plural(len(names), noun)  # the table names them


def listing(items: Iterable[str], conjunction: str = "and") -> str:
    words = list(items)
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
