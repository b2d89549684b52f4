"""The report's figures: the scores here, and the curves and ablations beside this file."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from isoflop.studies.manifest import TaskEntry, format_flops
from isoflop.studies.published import CREDIT, Published
from isoflop.studies.report.ablation_figures import ablation_pictures
from isoflop.studies.report.curves import curve_pictures
from isoflop.studies.report.document import Picture
from isoflop.studies.report.drawing import (
    BACKDROP,
    GREY,
    MOST_PANELS,
    PUBLISHED,
    PUBLISHED_CAPTION,
    STYLE,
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
from isoflop.studies.report.series import device_hours
from isoflop.studies.results import Group, Results
from isoflop.studies.statistics import estimate

# The files that a report has only if there is something to show.
NAMES = re.compile(r"(score|hours|tasks|multipliers|loss|diagnostics|ablation-.+)\.(png|pdf|tex)")
SCORE_CAPTION = (
    "Means with 95% t intervals over pre-training seeds; small dots are single seeds. A dashed line is a control, "
    "which has no pre-training. Arms at one budget are set slightly apart, to be legible."
)
HOURS_CAPTION = (
    "The same scores against the mean device-hours of one pre-training run. Unlike FLOPs, hours depend on the devices, "
    "on what else they ran, and on how well the code suits each objective."
)


def draw_figures(results: Results, published: Published) -> dict[str, Picture]:
    """Those for which there is something to show, by name."""
    with matplotlib.style.context(["default", STYLE]):
        drawn = [*_score_pictures(results, published), *ablation_pictures(results, published), *curve_pictures(results)]
    return {each.name: each for each in drawn}


def _score_pictures(results: Results, published: Published) -> Iterator[Picture]:
    tasks = results.manifest.tasks
    at_largest = {group.name: list(group.scores(tasks).values()) for group in results.pretrained}
    names = strongest(at_largest)
    note = left_out(len(names), len(at_largest))
    if names and any(group.scores(tasks) for group in results.groups):
        caption = SCORE_CAPTION + PUBLISHED_CAPTION * bool(published) + note
        yield picture(_score_figure(results, names, [tasks], published), "score", "Score against compute", caption)
    if any(group.name in names and group.scores(tasks) and device_hours(group) for group in results.pretrained):
        figure = _score_figure(results, names, [tasks], {}, in_hours=True)
        yield picture(figure, "hours", "Score against device-hours", HOURS_CAPTION + note)
    scored = [[task] for task in tasks if any(group.scores([task]) for group in results.groups)]
    if names and scored and len(tasks) > 1:
        caption = f"Drawn as the score is, for each task's main metric.{left_out(MOST_PANELS, len(scored), 'first')}"
        figure = _score_figure(results, names, scored[:MOST_PANELS], {})
        yield picture(figure, "tasks", "Each task against compute", caption)


def _score_figure(
    results: Results,
    names: Sequence[str],
    task_sets: Sequence[Sequence[TaskEntry]],
    published: Published,
    in_hours: bool = False,
) -> Figure:
    figure, areas = panels(len(task_sets))
    groups, alone = [group for group in results.pretrained if group.name in names], len(areas) == 1
    styles, controls = {name: look(index) for index, name in enumerate(names)}, dict[Group, Look]()
    for group in groups:
        if control := results.controls.get(group.plan.control):  # one of several has the colour of its first arm
            colour = styles[group.name]["color"] if len(results.controls) > 1 else GREY
            controls.setdefault(control, {"color": colour, "linestyle": "--", "linewidth": 1})
    one_budget = len(results.budgets) == 1 and not in_hours
    # Names that would touch on the axis are in the legend.
    fits = len(names) * max(map(len, names)) <= 72 and sum(map(len, names)) <= 54
    on_axis = one_budget and alone and fits
    for axes, tasks in zip(areas, task_sets, strict=True):
        axes.set_xscale("log")
        positions = _by_hours(axes, groups) if in_hours else _by_flops(axes, groups, results.budgets, names)
        axes.minorticks_off()
        if on_axis:
            axes.set_xticks(list(positions.values()), [group.name for group in positions])
        _draw_controls(axes, controls, tasks)
        _draw_arms(axes, styles, positions, tasks, published)
        limit_to_scores(axes, results)
        label = f"{tasks[0].name} ({tasks[0].metric})" if len(tasks) == 1 else f"Mean score on {len(tasks)} tasks"
        (axes.set_ylabel if alone else axes.set_title)(label)
    label = "Pre-training device-hours" if in_hours else "Pre-training FLOPs"
    label += f": {format_flops(results.budgets[0])} for every arm" * one_budget
    (areas[0].set_xlabel if alone else figure.supxlabel)(label, fontsize=9)
    # Controls in their arms' colours are one entry, unless they are few enough to name.
    dashed = [(control.name, style) for control, style in controls.items()]
    dashed = dashed if len(dashed) <= 3 else [("controls", dashed[0][1] | {"color": GREY})]
    entries = [*(() if on_axis else styles.items()), *dashed, *[(CREDIT, PUBLISHED)] * bool(published)]
    if entries:
        legend(figure, entries)
    return figure


def _by_flops(axes: Axes, groups: Sequence[Group], budgets: list[float], names: Sequence[str]) -> dict[Group, float]:
    """Each group's position. The arms at one budget stand side by side."""
    edge, spread = ((budgets[-1] / budgets[0]) ** 0.1, 0.6) if len(budgets) > 1 else (2.0, 2.0)
    axes.set_xlim(budgets[0] / edge, budgets[-1] * edge)
    stride = math.ceil(len(budgets) / (8 if len(axes.figure.axes) == 1 else 3))
    ticks = budgets[::stride] if len(budgets) > 1 else []  # beside a lone tick, arms would seem to differ in compute
    axes.set_xticks(ticks, [format_flops(budget) for budget in ticks])
    shifts = {name: edge ** (spread * ((index + 0.5) / len(names) - 0.5)) for index, name in enumerate(names)}
    return {group: group.budget * shifts[group.name] for group in groups}


def _by_hours(axes: Axes, groups: Sequence[Group]) -> dict[Group, float]:
    positions = {group: hours for group in groups if (hours := device_hours(group))}
    least, most = min(positions.values()), max(positions.values())
    edge = max(most / least, 2) ** 0.1
    axes.set_xlim(least / edge, most * edge)
    round_numbers = LogLocator(subs=(1, 2, 5) if most < 300 * least else (1,))
    axes.xaxis.set_major_locator(round_numbers if most > 5 * least else MaxNLocator(5))
    axes.xaxis.set_major_formatter("{x:g}")
    return positions


def _draw_controls(axes: Axes, controls: Mapping[Group, Look], tasks: Sequence[TaskEntry]) -> None:
    for control, style in controls.items():
        points = [100 * value for value in control.scores(tasks).values()]
        if score := estimate(points):
            axes.axhline(score.mean, zorder=1, **style)
            axes.plot([_beside(axes, axes.get_xlim()[0])] * score.n, points, ".", color=style["color"], ms=4)
            if score.margin is not None and len(controls) == 1:
                axes.axhspan(score.mean - score.margin, score.mean + score.margin, color=GREY, alpha=0.13, linewidth=0)
    axes.use_sticky_edges = False


def _draw_arms(
    axes: Axes,
    styles: Mapping[str, Look],
    positions: Mapping[Group, float],
    tasks: Sequence[TaskEntry],
    published: Published,
) -> None:
    lines: dict[str, list[tuple[float, float]]] = {}
    for group, position in positions.items():
        points, colour = [100 * value for value in group.scores(tasks).values()], styles[group.name]["color"]
        mean = draw_mean(axes, position, _beside(axes, position), points, colour)
        lines.setdefault(group.name, []).append((position, mean))
        if group in published:
            star: Look = PUBLISHED | {"color": colour}
            axes.plot(position, published[group].score, **star)
        if len(points) < len(group.cells):
            note = {"color": colour, "fontsize": 7, "rotation": 90, "ha": "center", "va": "bottom", "zorder": 1.5}
            share = f"{len(points)} of {len(group.cells)} seeds"
            axes.text(position, 0.02, share, transform=axes.get_xaxis_transform(), bbox=BACKDROP, **note)
    for name, line in lines.items():
        axes.plot(*zip(*line, strict=True), linewidth=1.5, **styles[name])


def _beside(axes: Axes, position: float) -> float:
    left, right = axes.get_xlim()
    return position * (right / left) ** 0.012
