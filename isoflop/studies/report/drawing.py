"""What the report's figures have in common."""

import io
import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from isoflop.studies.published import CREDIT
from isoflop.studies.report.document import Picture
from isoflop.studies.results import Results
from isoflop.studies.statistics import estimate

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
MOST_LINES, MOST_PANELS = 12, 18

Look = dict[str, Any]

HOLLOW: Look = {"linestyle": "", "markerfacecolor": "none", "color": "black", "zorder": 4}
PUBLISHED, BEST = HOLLOW | {"marker": "*", "markersize": 11}, HOLLOW | {"marker": "o", "markersize": 11}
PUBLISHED_CAPTION = f" Stars are the ELECTRA paper's scores ({CREDIT})."


def picture(figure: Figure, name: str, title: str, caption: str) -> Picture:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png")
    figure.set_layout_engine("none")  # laying out takes most of the time, and once is enough
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})  # the same scores give the same file
    return Picture(title, caption, name, png.getvalue(), pdf.getvalue())


def panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(5.5, 3.8) if count == 1 else (7.2, 0.4 + 2.3 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def look(index: int) -> Look:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "markersize": 5}


def legend(figure: Figure, entries: Sequence[tuple[str, Look]]) -> None:
    labels = [f" {label}" for label, _ in entries]  # matplotlib hides a label that starts with an underscore
    columns = max(1, min(len(labels), int(figure.get_figwidth() * 13 / (max(map(len, labels)) + 5))))
    figure.set_figheight(figure.get_figheight() + 0.18 * ((len(labels) - 1) // columns))
    figure.legend([Line2D([], [], **style) for _, style in entries], labels, loc="outside upper center", ncols=columns)


def draw_mean(axes: Axes, position: float, beside: float, values: Sequence[float], colour: str) -> float:
    """Draws the interval and the single seeds. Returns the mean, or else NaN, which breaks a line."""
    mean = estimate(values)
    if mean and mean.margin is not None:
        axes.errorbar(position, mean.mean, mean.margin, color=colour, capsize=2, linewidth=1)
        axes.plot([beside] * mean.n, values, ".", color=colour, alpha=0.6, ms=5, mew=0)
    return mean.mean if mean else math.nan


def limit_to_scores(axes: Axes, results: Results) -> None:
    """Cuts the axis at what a score can be. With two seeds, an interval may span hundreds of points."""
    scores = (
        score for group in results.groups for task in results.manifest.tasks for score in group.scores([task]).values()
    )
    least = -100 if min(scores, default=0) < 0 else 0  # a correlation may be negative
    bottom, top = axes.get_ylim()
    axes.set_ylim(max(bottom, least - 3), min(top, 103))


def strongest(values: dict[str, list[float]]) -> list[str]:
    """As many of the names as a figure has room for, those with the highest mean, in their own order."""
    ranked = sorted(values, key=lambda name: -sum(values[name]) / len(values[name]) if values[name] else math.inf)
    return [name for name in values if name in ranked[:MOST_LINES]]


def left_out(shown: int, planned: int, what: str = "best lines") -> str:
    return f" Only the {shown} {what} of {planned} are drawn." if shown < planned else ""
