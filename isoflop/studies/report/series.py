"""A sweep, read along one of its settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from isoflop.studies.manifest import Value, describe, qualified
from isoflop.studies.results import Group, Results


@dataclass(frozen=True)
class Series:
    """Groups that differ only in that setting, and in those that change together with it."""

    name: str
    budget: float | None  # 0 for a control; None in a study that is sized in steps or tokens
    groups: dict[Value, Group]  # in the sweep's order


def all_series(results: Results, key: str) -> list[Series]:
    """Those of the controls first. Arms that do not have the setting have none."""
    moving, found = {key, *companions(results, key)}, dict[tuple[str, float | None], Series]()
    for group in (group for group in results.groups if key in group.swept):
        others = {other: value for other, value in group.swept.items() if other not in moving}
        own = group.plan.qualifier.removesuffix(describe(group.swept)).removesuffix(", ")  # a control's arm
        name = qualified(group.arm, ", ".join(filter(None, [own, describe(others)])))
        budget = group.budget if results.manifest.budgeted or not group.budget else None
        found.setdefault((name, budget), Series(name, budget, {})).groups[group.swept[key]] = group
    return list(found.values())


def companions(results: Results, key: str) -> list[str]:
    """The settings whose value follows from that of `key`, as in a list of whole model shapes."""

    def follows(other: str) -> bool:
        both = [group.swept for group in results.pretrained if key in group.swept and other in group.swept]
        pairs = {(swept[key], swept[other]) for swept in both}
        return len(pairs) == len(dict(pairs)) and len(set(dict(pairs).values())) > 1

    return [other for other in results.swept if other != key and follows(other)]


def leading_keys(results: Results) -> list[str]:
    """The swept settings, less those that follow from an earlier one."""
    following = [companions(results, key) for key in results.swept]
    return [key for index, key in enumerate(results.swept) if not any(key in keys for keys in following[:index])]


def best_group(results: Results, key: str, series: Series) -> tuple[Group | None, bool]:
    """That with the best mean, and whether no lower, or no higher, value has one. Nothing lies below 0."""
    sign, keys = 1 if results.manifest.tasks else -1, [key, *companions(results, key)]
    same_loss = all(each.startswith(("model.", "optimizer.", "batch")) and "vocabulary" not in each for each in keys)
    groups = {value: group for value, group in series.groups.items() if measured(results, group)}
    if len(groups) < 2 or series.budget == 0 or not (results.manifest.tasks or same_loss):
        return None, False
    means = {value: sign * fmean(measured(results, group).values()) for value, group in groups.items()}
    best = max(means, key=means.__getitem__)
    if key == "model":  # a name, so its size is what a token costs
        costs = {value: _flops_per_token(group) for value, group in groups.items()}
        return groups[best], all(costs.values()) and costs[best] in (min(costs.values()), max(costs.values()))
    ends = (min(means), max(means)) if are_numbers(list(means)) else ()  # type: ignore[type-var]
    return groups[best], best != 0 and best in ends


def _flops_per_token(group: Group) -> float:
    """0 if it is not known, as while runs with scores are pre-trained again for their weights."""
    return next((cell.flops / cell.result["tokens"] for cell in group.cells if cell.state == "finished"), 0)


def are_numbers(values: Sequence[Value]) -> bool:
    return not any(isinstance(value, str | bool) for value in values)


def device_hours(group: Group) -> float:
    """The mean of the finished pre-training runs that have recorded theirs, or else 0."""
    hours = [cell.device_hours for cell in group.cells if cell.state == "finished"]
    return fmean(list(filter(None, hours)) or [0])


def measured(results: Results, group: Group) -> dict[int, float]:
    """By seed, the score in points or, without tasks, the validation loss."""
    tasks = results.manifest.tasks
    return {seed: 100 * score for seed, score in group.scores(tasks).items()} if tasks else group.losses()


def file_name(key: str) -> str:
    return "ablation-" + re.sub(r"[^\w.-]+", "_", key)
