"""What a ladder of budgets shows: the compute that an arm needs to match the baseline, and where curves cross."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean

import numpy as np

from isoflop.studies.gaps import Curve, Gap, Place, gap
from isoflop.studies.manifest import format_flops
from isoflop.studies.report.comparisons import against_control, between_arms
from isoflop.studies.report.document import Table
from isoflop.studies.report.series import device_hours
from isoflop.studies.report.tables import MISSING, pair_name, points
from isoflop.studies.results import Group, Results

Ladder = dict[float, Group]  # an arm at one point of the sweep, by budget

METHOD = (
    "Curves join the mean scores by straight lines in log FLOPs. Nothing is extrapolated: ≤, ≥, < and > mark what lies "
    "beyond the budgets with scores. The 95% intervals resample whole seeds (jackknife), take at least two, and are "
    "not corrected for their number."
)


def multiplier_table(results: Results) -> Table:
    helped = {pair.first for pair in against_control(results) if pair.winner == pair.first.name}
    baseline = "".join(results.arms[:1])
    rows = [
        _multiplier_row(results, ladder, rivals, target, target in helped)
        for rivals, ladder in _pairs(results)
        for target in rivals.values()
        if target.arm == baseline and target.scores(results.manifest.tasks)
    ]
    caption = (
        f"The FLOPs at which each arm first reaches the score that the baseline, {baseline}, has at a budget. The "
        "multiplier is that budget over these FLOPs, so above 1 the arm is cheaper; beside it is the same in "
        f"device-hours. {METHOD} No gain: the baseline scored as much with less pre-training, or none. Weak: it was "
        "not shown to beat its control. Dips: the arm falls below the score again. Partial: runs are missing."
    )
    header = ["Arm", "Budget", "Score", "Needs", "Multiplier", "Interval", "In hours", "Note"]
    return Table("Compute multipliers", caption, header, rows)


def _multiplier_row(results: Results, ladder: Ladder, rivals: Ladder, target: Group, helped: bool) -> list[str]:
    tasks, budget = results.manifest.tasks, target.budget
    scores, control = target.scores(tasks), results.controls.get(target.plan.control)
    row = [ladder[min(ladder)].name, format_flops(budget), points(fmean(scores.values()))]
    cheaper = [group.scores(tasks) for group in (control, *rivals.values()) if group and group.budget < budget]
    if any(each and fmean(each.values()) >= fmean(scores.values()) for each in cheaper):
        return [*row, *[MISSING] * 4, "no gain"]  # compute that the baseline wasted would flatter the arm
    found = gap(_curve(results, ladder), dict.fromkeys(ladder, scores))
    if found is None:
        return [*row, *[MISSING] * 4, "partial"]

    def multiplier(flops: float) -> str:
        bound = "≥ " if flops == 0 else "< " if flops == math.inf else ""
        return f"{bound}{budget / np.clip(flops, found.budgets[0], found.budgets[-1]):.3g}"

    place = found.closes()
    hours = [device_hours(group) for group in (target, *map(ladder.__getitem__, found.budgets))]
    in_hours = MISSING
    if 0 < place.flops < math.inf and all(hours):
        needed = np.exp(np.interp(math.log(place.flops), np.log(found.budgets), np.log(hours[1:])))
        in_hours = f"{hours[0] / needed:.3g}×"
    notes = {
        "weak": not helped,
        "dips": (found.mean[np.exp(found.logs) > place.flops] < -1e-9).any(),
        "partial": any(len(group.scores(tasks)) < len(group.cells) for group in (target, *ladder.values())),
    }
    interval = _interval(found, Place(place.flops, place.high, place.low), multiplier)
    note = ", ".join(name for name, holds in notes.items() if holds)
    return [*row, _flops(found, place.flops), f"{multiplier(place.flops)}×", interval, in_hours, note]


def crossing_table(results: Results) -> Table:
    rows = []
    for first, second in _pairs(results):
        found = gap(_curve(results, first), _curve(results, second))
        if found and len(found.budgets) > 1:
            rows += _crossing_rows(found, first[found.budgets[0]], second[found.budgets[0]])
    caption = (
        "Where the mean curves of two arms cross. The interval is the stretch around it in which neither is shown to "
        f"be ahead, and the crossing is shown if each is ahead on its side of that. {METHOD}"
    )
    return Table("Crossings", caption, ["Pair", "Cross at", "Interval", "Finding"], rows, labels=1)


def _crossing_rows(found: Gap, first: Group, second: Group) -> list[list[str]]:
    name, rows = pair_name(first, second), []
    for crossing in found.crossings():
        finding = f"{(first if crossing.rising else second).arm} overtakes{'' if crossing.shown else ': not shown'}"
        interval = _interval(found, crossing.place, lambda flops: _flops(found, flops))
        rows.append([name, format_flops(crossing.place.flops), interval, finding])
    span = f"none from {format_flops(found.budgets[0])} to {format_flops(found.budgets[-1])}"
    return rows or [[name, MISSING, MISSING, span]]


def _pairs(results: Results) -> Iterator[tuple[Ladder, Ladder]]:
    """Each two arms at the same point of the sweep, in the study's order."""
    ladders: dict[str, Ladder] = {}
    for group in results.pretrained:
        ladders.setdefault(group.name, {})[group.budget] = group
    for first, second in dict.fromkeys((pair.first.name, pair.second.name) for pair in between_arms(results)):
        if len(ladders[first]) > 1:
            yield ladders[first], ladders[second]


def _curve(results: Results, ladder: Ladder) -> Curve:
    return {budget: group.scores(results.manifest.tasks) for budget, group in ladder.items()}


def _flops(found: Gap, flops: float) -> str:
    bound = "≤ " if flops == 0 else "> " if flops == math.inf else ""
    return bound + format_flops(np.clip(flops, found.budgets[0], found.budgets[-1]))


def _interval(found: Gap, place: Place, show: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(show, (place.low, place.high)))) if found.has_interval else MISSING
