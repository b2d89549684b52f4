"""The report's figures: the scores here, and the curves and ablations beside this file."""

import math
import re
from collections.abc import Iterator, Sequence

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from isoflop.studies.manifest import TaskEntry, format_flops
from isoflop.studies.report.ablation_figures import ablation_pictures
from isoflop.studies.report.curves import curve_pictures
from isoflop.studies.report.document import Picture
from isoflop.studies.report.drawing import (
    BACKDROP,
    GREY,
    MOST_PANELS,
    STYLE,
    Look,
    draw_mean,
    left_out,
    legend,
    look,
    panels,
    picture,
    strongest,
)
from isoflop.studies.results import Group, Results
from isoflop.studies.statistics import estimate

# The files that a report has only if there is something to show.
NAMES = re.compile(r"(score|tasks|loss|diagnostics|ablation-.+)\.(png|pdf|tex)")
SCORE_CAPTION = (
    "Means with 95% t intervals over pre-training seeds; small dots are single seeds. A dashed line is a control, "
    "which has no pre-training. Arms at one budget are set slightly apart, to be legible."
)


def draw_figures(results: Results) -> dict[str, Picture]:
    """Those for which there is something to show, by name."""
    with matplotlib.style.context(["default", STYLE]):
        drawn = (*_score_pictures(results), *ablation_pictures(results), *curve_pictures(results))
    return {each.name: each for each in drawn}


def _score_pictures(results: Results) -> Iterator[Picture]:
    tasks = results.manifest.tasks
    at_largest = {group.name: list(group.scores(tasks).values()) for group in results.pretrained}
    names = strongest(at_largest)
    note = left_out(len(names), len(at_largest))
    if names and any(group.scores(tasks) for group in results.groups):
        yield picture(_score_figure(results, names, [tasks]), "score", "Score against compute", SCORE_CAPTION + note)
    scored = [[task] for task in tasks if any(group.scores([task]) for group in results.groups)]
    if names and scored and len(tasks) > 1:
        caption = f"Drawn as the score is, for each task's main metric.{left_out(MOST_PANELS, len(scored), 'first')}"
        yield picture(
            _score_figure(results, names, scored[:MOST_PANELS]), "tasks", "Each task against compute", caption
        )


def _score_figure(results: Results, names: Sequence[str], task_sets: Sequence[Sequence[TaskEntry]]) -> Figure:
    figure, areas = panels(len(task_sets))
    controls: dict[Group, Look] = {}
    for group in (group for group in results.pretrained if group.name in names):
        if control := results.controls.get(group.plan.control):  # one of several has the colour of its first arm
            colour = look(names.index(group.name))["color"] if len(results.controls) > 1 else GREY
            controls.setdefault(control, {"color": colour, "linestyle": "--", "linewidth": 1})
    for axes, tasks in zip(areas, task_sets, strict=True):
        _draw_scores(axes, results, names, controls, tasks)
        label = f"{tasks[0].name} ({tasks[0].metric})" if len(tasks) == 1 else f"Mean score on {len(tasks)} tasks"
        (axes.set_ylabel if len(areas) == 1 else axes.set_title)(label)
    only_budget = f": {format_flops(results.budgets[0])} for every arm" if len(results.budgets) == 1 else ""
    (areas[0].set_xlabel if len(areas) == 1 else figure.supxlabel)(f"Pre-training FLOPs{only_budget}", fontsize=9)
    entries = [(name, look(index)) for index, name in enumerate(names)]
    legend(figure, entries + [(control.name, style) for control, style in controls.items()])
    return figure


def _draw_scores(
    axes: Axes, results: Results, names: Sequence[str], controls: dict[Group, Look], tasks: Sequence[TaskEntry]
) -> None:
    budgets = results.budgets
    edge = (budgets[-1] / budgets[0]) ** 0.12 if len(budgets) > 1 else 2.0  # the factor left free on each side
    axes.set(xscale="log", xlim=(budgets[0] / edge, budgets[-1] * edge))
    stride = math.ceil(len(budgets) / (8 if len(axes.figure.axes) == 1 else 3))
    ticks = budgets[::stride] if len(budgets) > 1 else []  # beside a lone tick, arms would seem to differ in compute
    axes.set_xticks(ticks, [format_flops(budget) for budget in ticks])
    axes.minorticks_off()

    for control, style in controls.items():
        points = [100 * value for value in control.scores(tasks).values()]
        if score := estimate(points):
            axes.axhline(score.mean, zorder=1, **style)
            axes.plot([budgets[0] / edge**0.85] * score.n, points, ".", color=style["color"], ms=4)
            if score.margin is not None and len(controls) == 1:
                axes.axhspan(score.mean - score.margin, score.mean + score.margin, color=GREY, alpha=0.13, linewidth=0)
    axes.use_sticky_edges = False

    for index, name in enumerate(names):
        style = look(index)
        shift = edge ** ((index + 0.5) / len(names) - 0.5)
        line = []
        for group in (group for group in results.pretrained if group.name == name):
            points, position = [100 * value for value in group.scores(tasks).values()], group.budget * shift
            beside = position * edge ** (0.3 / (len(names) + 1))
            line.append((position, draw_mean(axes, position, beside, points, style["color"])))
            if len(points) < len(group.cells):
                note = {"color": style["color"], "fontsize": 7, "rotation": 90, "ha": "center", "va": "bottom"}
                share = f"{len(points)} of {len(group.cells)} seeds"
                axes.text(
                    position, 0.02, share, transform=axes.get_xaxis_transform(), bbox=BACKDROP, zorder=1.5, **note
                )
        axes.plot(*zip(*line, strict=True), linewidth=1.5, **style)
