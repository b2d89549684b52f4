"""Figures of what pre-training has logged."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from isoflop.studies.manifest import Cell, format_flops
from isoflop.studies.report.document import Picture
from isoflop.studies.report.drawing import COLOURS, MOST_LINES, MOST_PANELS, left_out, legend, panels, picture
from isoflop.studies.results import Results
from isoflop.studies.status import finite

BOOKKEEPING = {"step", "flops", "tokens", "loss", "learning_rate", "tokens_per_second", "seconds", "utilisation"}
LOSS_CAPTION = (
    "Lines are training and dots are validation, for every seed; a cross ends a diverged run, whose loss is "
    "capped at twice its first value. Each budget is a run of its own. "
    "Losses of different objectives are not comparable, so each arm has its own panel."
)


def curve_pictures(results: Results) -> Iterator[Picture]:
    logged: dict[str, dict[str, Any]] = {arm: {} for arm in results.arms}
    for cell in results.cells:
        for row in cell.curve:
            logged[cell.cell.arm] |= row
    names = [(arm, name) for arm in logged for name in logged[arm] if not name.startswith("validation_")]
    losses, own = [pair for pair in names if pair[1] == "loss"], [pair for pair in names if pair[1] not in BOOKKEEPING]
    for series, name, title, caption in (
        (losses, "loss", "Pre-training loss", LOSS_CAPTION),
        (own, "diagnostics", "Diagnostics", "What each objective logs about itself, drawn as the loss is."),
    ):
        if series:
            note = left_out(MOST_PANELS, len(series), "first panels")
            yield picture(_figure(results, series[:MOST_PANELS]), name, title, caption + note)


def _figure(results: Results, series: Sequence[tuple[str, str]]) -> Figure:
    """A panel for each (arm, logged name), with a line for each run."""
    figure, areas = panels(len(series))
    few = len({(group.budget, group.plan.qualifier) for group in results.pretrained}) <= MOST_LINES

    def kind(cell: Cell) -> str:
        return f"{format_flops(cell.budget)} FLOPs" + (f", {cell.qualifier}" if few and cell.qualifier else "")

    # Budgets and points of a sweep are ordered, so they take shades, and the palette's colours go on meaning arms.
    kinds = list(dict.fromkeys(kind(group.plan) for group in results.pretrained))
    shades = matplotlib.colormaps["viridis"](np.linspace(0.05, 0.75, len(kinds)))
    colours = dict(zip(reversed(kinds), shades, strict=True))
    for axes, (arm, name) in zip(areas, series, strict=True):
        cells = [cell for cell in results.cells if cell.cell.arm == arm and cell.curve]
        lines, dots = ([_series(cell.curve, key) for cell in cells] for key in (name, f"validation_{name}"))
        for cell, line in zip(cells, lines, strict=True):
            if cell.state == "diverged" and line.size:
                if name.endswith("loss"):
                    line[:, 1] = np.minimum(line[:, 1], 2 * abs(line[0, 1]))  # or it would flatten the other runs
                axes.plot(*line[-1], "x", color=COLOURS[1], markersize=7, markeredgewidth=2)
        # One artist for all the runs, since one each takes a minute for a thousand.
        own, many = np.array([colours[kind(cell.cell)] for cell in cells]), len(cells) > 100
        axes.add_collection(LineCollection(lines, colors=own, linewidths=0.8, alpha=0.6, rasterized=many))
        flops, values = np.concatenate(dots).T
        axes.scatter(flops, values, 6, own.repeat(list(map(len, dots)), 0), zorder=3, rasterized=many)
        axes.autoscale()
        axes.set_title(textwrap.fill(f"{arm}: {name}", 28))
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.xaxis.set_major_formatter(lambda flops, _: format_flops(flops))
    figure.supxlabel("Pre-training FLOPs", fontsize=9)
    legend(figure, [(label, {"color": colours[label]}) for label in kinds[:: len(kinds) // (MOST_LINES + 1) + 1]])
    return figure


def _series(curve: Sequence[dict[str, Any]], name: str) -> np.ndarray:
    """FLOPs and values, of shape (points, 2)."""
    points = [(row["flops"], row[name]) for row in curve if name in row and finite(row[name]) is not None]
    return np.array(points, float).reshape(-1, 2)
