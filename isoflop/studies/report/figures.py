"""The report's figures, each saved as PNG and PDF."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from isoflop.studies.manifest import TaskEntry, format_flops
from isoflop.studies.report.document import Picture
from isoflop.studies.results import Results
from isoflop.studies.statistics import estimate
from isoflop.studies.status import finite

# Okabe and Ito's colour-blind safe palette, less its yellow. Markers repeat at another period, so pairs stay distinct.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "osD^vP"
GREY = "#666666"
BACKDROP = {"facecolor": "white", "linewidth": 0, "alpha": 0.8, "pad": 1}
STYLE = {
    "text.parse_math": False,  # a name with dollar signs is a name
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "savefig.dpi": 200,
}
BOOKKEEPING = {"step", "flops", "tokens", "loss", "learning_rate", "tokens_per_second", "seconds"}
CAPTIONS = {
    "score": (
        "Score against compute",
        "Means with 95% t intervals over pre-training seeds; small dots are single seeds. The dashed line and band "
        "are the control, which has no pre-training. Arms at one budget are set slightly apart, to be legible.",
    ),
    "tasks": ("Each task against compute", "Drawn as the score is, for each task's main metric."),
    "loss": (
        "Pre-training loss",
        "Lines are training and dots are validation, for every seed; a cross ends a diverged run, whose loss is "
        "capped at twice its first value. Each budget is a run of its own. "
        "Losses of different objectives are not comparable, so each arm has its own panel.",
    ),
    "diagnostics": ("Diagnostics", "What each objective logs about itself, drawn as the loss is."),
}


def draw_figures(results: Results, folder: Path) -> dict[str, Picture]:
    """Saves the figures for which there is something to show."""
    tasks = results.manifest.tasks
    scored = [[task] for task in tasks if any(group.scores([task]) for group in results.groups)]
    has_score = any(group.scores(tasks) for group in results.groups)
    logged = {
        (group.arm, name): None
        for group in results.pretrained
        for cell in group.cells
        for row in cell.curve
        for name in row
    }
    own = [(arm, name) for arm, name in logged if name not in BOOKKEEPING and not name.startswith("validation_")]
    pictures = {}
    with matplotlib.style.context(["default", STYLE]):
        figures = {
            "score": _score_figure(results, [tasks] if has_score else []),
            "tasks": _score_figure(results, scored if len(tasks) > 1 else []),
            "loss": _curve_figure(results, [(arm, name) for arm, name in logged if name == "loss"]),
            "diagnostics": _curve_figure(results, own),
        }
        for name, figure in figures.items():
            for path in (folder / f"{name}.png", folder / f"{name}.pdf"):
                if figure is None:
                    path.unlink(missing_ok=True)  # left by an earlier, wider study
                else:
                    figure.savefig(path)
                    figure.set_layout_engine("none")  # laying out takes most of the time, and once is enough
                    pictures[name] = Picture(*CAPTIONS[name], f"{name}.png")
    return pictures


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(5.5, 3.8) if count == 1 else (7.2, 0.4 + 2.3 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _look(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "markersize": 5}


def _legend(figure: Figure, entries: Sequence[tuple[str, dict[str, Any]]]) -> None:
    labels = [f" {label}" for label, _ in entries]  # matplotlib hides a label that starts with an underscore
    columns = max(1, min(len(labels), int(figure.get_figwidth() * 13 / (max(map(len, labels)) + 5))))
    figure.set_figheight(figure.get_figheight() + 0.18 * ((len(labels) - 1) // columns))
    figure.legend([Line2D([], [], **look) for _, look in entries], labels, loc="outside upper center", ncols=columns)


def _score_figure(results: Results, task_sets: Sequence[Sequence[TaskEntry]]) -> Figure | None:
    if not task_sets or not results.budgets:
        return None
    figure, panels = _panels(len(task_sets))
    for axes, tasks in zip(panels, task_sets, strict=True):
        _draw_scores(axes, results, tasks)
        label = f"{tasks[0].name} ({tasks[0].metric})" if len(tasks) == 1 else f"Mean score on {len(tasks)} tasks"
        (axes.set_ylabel if len(panels) == 1 else axes.set_title)(label)
    only_budget = f": {format_flops(results.budgets[0])} for every arm" if len(results.budgets) == 1 else ""
    (panels[0].set_xlabel if len(panels) == 1 else figure.supxlabel)(f"Pre-training FLOPs{only_budget}", fontsize=9)
    control = [("control", {"color": GREY, "linestyle": "--", "linewidth": 1})] if results.control else []
    _legend(figure, [(arm, _look(index)) for index, arm in enumerate(results.arms)] + control)
    return figure


def _draw_scores(axes: Axes, results: Results, tasks: Sequence[TaskEntry]) -> None:
    budgets, arms = results.budgets, results.arms
    edge = (budgets[-1] / budgets[0]) ** 0.12 if len(budgets) > 1 else 2.0  # the factor left free on each side
    axes.set(xscale="log", xlim=(budgets[0] / edge, budgets[-1] * edge))
    stride = math.ceil(len(budgets) / (8 if len(axes.figure.axes) == 1 else 3))
    ticks = budgets[::stride] if len(budgets) > 1 else []  # beside a lone tick, arms would seem to differ in compute
    axes.set_xticks(ticks, [format_flops(budget) for budget in ticks])
    axes.minorticks_off()

    control = list(results.control.scores(tasks).values()) if results.control else []
    if score := estimate(100 * value for value in control):
        axes.axhline(score.mean, color=GREY, linestyle="--", linewidth=1, zorder=1)
        axes.plot([budgets[0] / edge**0.85] * score.n, [100 * value for value in control], ".", color=GREY, ms=4)
        if score.margin is not None:
            axes.axhspan(score.mean - score.margin, score.mean + score.margin, color=GREY, alpha=0.13, linewidth=0)
    axes.use_sticky_edges = False

    for index, arm in enumerate(arms):
        look = _look(index)
        shift = edge ** ((index + 0.5) / len(arms) - 0.5)
        line = []
        for group in (group for group in results.pretrained if group.arm == arm):
            points = [100 * value for value in group.scores(tasks).values()]
            score, position = estimate(points), group.budget * shift
            line.append((position, score.mean if score else math.nan))  # a budget with no score breaks the line
            if score and score.margin is not None:
                axes.errorbar(position, score.mean, score.margin, color=look["color"], capsize=2, linewidth=1)
                beside = position * edge ** (0.3 / (len(arms) + 1))
                axes.plot([beside] * score.n, points, ".", color=look["color"], alpha=0.6, ms=5, mew=0)
            if len(points) < len(group.cells):
                note = {"color": look["color"], "fontsize": 7, "rotation": 90, "ha": "center", "va": "bottom"}
                share = f"{len(points)} of {len(group.cells)} seeds"
                axes.text(
                    position, 0.02, share, transform=axes.get_xaxis_transform(), bbox=BACKDROP, zorder=1.5, **note
                )
        axes.plot(*zip(*line, strict=True), linewidth=1.5, **look)


def _curve_figure(results: Results, series: Sequence[tuple[str, str]]) -> Figure | None:
    """A panel for each (arm, logged name), with a line for each run."""
    if not series:
        return None
    figure, panels = _panels(len(series))
    # Budgets are ordered, so they take shades, and the palette's colours go on meaning arms.
    shades = matplotlib.colormaps["viridis"](np.linspace(0.05, 0.75, len(results.budgets)))
    colours = dict(zip(reversed(results.budgets), shades, strict=True))
    for axes, (arm, name) in zip(panels, sorted(series, key=lambda pair: results.arms.index(pair[0])), strict=True):
        for cell in (cell for cell in results.cells if cell.cell.arm == arm):
            colour, training = colours[cell.cell.budget], _series(cell.curve, name)
            if cell.state == "diverged" and name.endswith("loss") and training.size:
                training[1] = np.minimum(training[1], 2 * abs(training[1, 0]))  # or it would flatten the other runs
            axes.plot(*training, color=colour, linewidth=0.8, alpha=0.6)
            axes.plot(*_series(cell.curve, f"validation_{name}"), "o", color=colour, markersize=2.5)
            if cell.state == "diverged":
                axes.plot(*training[:, -1:], "x", color=COLOURS[1], markersize=7, markeredgewidth=2)
        axes.set_title(textwrap.fill(f"{arm}: {name}", 28))
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.xaxis.set_major_formatter(lambda flops, _: format_flops(flops))
    figure.supxlabel("Pre-training FLOPs", fontsize=9)
    _legend(figure, [(f"{format_flops(budget)} FLOPs", {"color": colours[budget]}) for budget in results.budgets])
    return figure


def _series(curve: Sequence[dict[str, Any]], name: str) -> np.ndarray:
    """FLOPs and values, of shape (2, points)."""
    return np.array([(row["flops"], row[name]) for row in curve if finite(row.get(name)) is not None]).reshape(-1, 2).T
