"""A figure for each swept setting."""

import textwrap
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from isoflop.studies.manifest import CONTROL, Value, format_flops, format_value
from isoflop.studies.published import CREDIT, Published
from isoflop.studies.report.ablations import LOSS_CAUTION
from isoflop.studies.report.document import Picture
from isoflop.studies.report.drawing import (
    BEST,
    GREY,
    MOST_PANELS,
    PUBLISHED,
    PUBLISHED_CAPTION,
    Look,
    draw_mean,
    left_out,
    legend,
    limit_to_scores,
    look,
    panels,
    picture,
    strongest,
)
from isoflop.studies.report.series import all_series, are_numbers, best_group, file_name, measured
from isoflop.studies.results import Results

CAPTION = (
    "Means with 95% t intervals over pre-training seeds; small dots are single seeds. Lines are set slightly apart, "
    "to be legible. Controls are dashed, and a level line is an arm or control that the setting does not apply to."
)


def ablation_pictures(results: Results, published: Published) -> Iterator[Picture]:
    for key in results.swept:
        if any(measured(results, group) for group in results.groups if key in group.swept):
            yield _picture(results, key, published)


def _picture(results: Results, key: str, published: Published) -> Picture:
    """A panel for each budget, and a line for each arm at each value of the other settings."""
    tasks, series = results.manifest.tasks, all_series(results, key)
    level = [group for group in results.groups if key not in group.swept]
    members = [(each.name, group) for each in series for group in each.groups.values()]
    overall: dict[str, list[float]] = {}
    for name, group in [*members, *((group.name, group) for group in level)]:
        overall.setdefault(name, []).extend(value if tasks else -value for value in measured(results, group).values())
    overall = {name: values for name, values in overall.items() if values}
    controls = {name for name, group in members if group.arm == CONTROL} | {
        group.name for group in results.controls.values()
    }
    names = strongest(dict(sorted(overall.items(), key=lambda item: item[0] in controls)))
    styles: dict[str, Look] = {
        name: look(index) | {"linestyle": "--" if name in controls else "-"} for index, name in enumerate(names)
    }
    for name in styles.keys() & {group.name for group in level}:
        styles[name] |= {"marker": "", "linestyle": "--" if name in controls else ":"}
    if CONTROL in styles:
        styles[CONTROL]["color"] = GREY

    values = list(dict.fromkeys(group.swept[key] for _, group in members))
    budgets = results.budgets[-MOST_PANELS:] if results.manifest.budgeted else [None]
    figure, areas = panels(len(budgets))
    marks: dict[str, Look] = {}
    for axes, budget in zip(areas, budgets, strict=True):
        places = _place(axes, values, crowded=len(areas) > 1)
        gap = np.diff(list(places.values())).min() if len(places) > 1 else 1
        drawn = [each for each in series if each.name in styles and each.budget in (0, budget)]
        for index, each in enumerate(drawn):
            style, step = styles[each.name], 0.3 * gap / len(drawn)
            line, (best, _) = [], best_group(results, key, each)
            for value in (value for value in places if value in each.groups):
                position, group = places[value] + step * (index - (len(drawn) - 1) / 2), each.groups[value]
                seeds = list(measured(results, group).values())
                line.append((position, draw_mean(axes, position, position + 0.4 * step, seeds, style["color"])))
                if group is best:
                    axes.plot(*line[-1], **marks.setdefault("best mean", BEST))
                if group in published:
                    star = marks.setdefault(CREDIT, PUBLISHED) | {"color": style["color"]}
                    axes.plot(position, published[group].score, **star)
            joined: Look = {} if are_numbers(values) else {"linestyle": ""}
            axes.plot(*zip(*line, strict=True), linewidth=1.5, **style | joined)
        for group in level:
            if group.name in styles and group.budget in (0, budget or group.budget) and measured(results, group):
                axes.axhline(fmean(measured(results, group).values()), linewidth=1, zorder=1, **styles[group.name])
        axes.set_xlim(min(places.values()) - 0.4 * gap, max(places.values()) + 0.4 * gap)
        axes.set_title(f"{format_flops(budget)} FLOPs" if budget else "")
        if axes is not areas[0]:
            axes.sharey(areas[0])
    areas[0].autoscale(axis="y")
    if tasks:
        limit_to_scores(areas[0], results)
    alone = len(areas) == 1
    (areas[0].set_xlabel if alone else figure.supxlabel)(key, fontsize=9)
    (areas[0].set_ylabel if alone else figure.supylabel)("Score" if tasks else "Validation loss", fontsize=9)
    legend(figure, [*styles.items(), *marks.items()])
    caption = CAPTION + left_out(len(names), len(overall)) + ("" if tasks else f" {LOSS_CAUTION}")
    caption += PUBLISHED_CAPTION * (CREDIT in marks)
    return picture(figure, file_name(key), f"{'Score' if tasks else 'Validation loss'} against {key}", caption)


def _place(axes: Axes, values: Sequence[Value], crowded: bool) -> dict[Value, float]:
    """Each value's position, from left to right. Numbers that span a factor of 8 go by their logarithm."""
    positions = np.arange(len(values), dtype=float)
    if are_numbers(values):
        values = sorted(values)  # type: ignore[type-var]
        positions = np.array(values, float)
        positions = np.log(positions) if 0 < 8 * positions[0] <= positions[-1] else positions
    labels = [textwrap.fill(format_value(value), 20) for value in values]
    stride = len(values) // 13 + 1 if are_numbers(values) else 1
    tight = sum(map(len, labels[::stride])) > (20 if crowded else 50)
    slant: Look = {"rotation": 35, "ha": "right"} if tight else {}
    axes.set_xticks(positions[::stride], labels[::stride], **slant)
    return dict(zip(values, positions.tolist(), strict=True))
