"""A sweep, read along one of its settings."""

import re
from dataclasses import dataclass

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


def measured(results: Results, group: Group) -> dict[int, float]:
    """By seed, the score in points or, without tasks, the validation loss."""
    tasks = results.manifest.tasks
    return {seed: 100 * score for seed, score in group.scores(tasks).items()} if tasks else group.losses()


def file_name(key: str) -> str:
    return "ablation-" + re.sub(r"[^\w.-]+", "_", key)
