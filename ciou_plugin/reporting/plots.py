"""The plots of reports. They use no pyplot state, and take labels as plain text."""

from __future__ import annotations

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ciou_plugin.evaluation.interval import Difference
from ciou_plugin.files import replacing
from ciou_plugin.reporting.tables import one_line

COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")  # Okabe and Ito
VERDICT_COLOURS = {"better": "#00795a", "worse": "#b84a00", "no clear difference": "#555555"}
WIDTH = 4.6  # inches: the text stays legible on a phone
LABEL_WIDTH = 26  # characters
MOST_BANDS = 4  # more would blur into one
STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser sets the text, and has a font for every script
    "svg.hashsalt": "ciou",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


@contextmanager
def styled() -> Iterator[None]:
    """Figures are made and saved inside this."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@contextmanager
def saved(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of that size in inches, which then becomes a PNG file."""
    with styled(), replacing(path) as draft:
        yield (figure := Figure((width, height), layout="constrained"))
        figure.savefig(draft, format="png", dpi=130)


def new_axes(height: float = 3.0) -> Axes:
    return Figure((WIDTH, height), layout="constrained").subplots()


def as_data_url(axes: Axes) -> str:
    """The figure as SVG, in a data address for a page's `img`."""
    buffer = io.BytesIO()
    cast(Figure, axes.figure).savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def label(text: str) -> str:
    return textwrap.fill(one_line(text), LABEL_WIDTH, max_lines=3, placeholder="…")


def draw_intervals(axes: Axes, rows: Sequence[tuple[str, Difference]], metric: str) -> None:
    """Each difference as a point with its interval, and each seed's own as a small ring."""
    axes.axvline(0, color="black", linewidth=0.8)
    for row, (_, difference) in enumerate(rows):
        colour = VERDICT_COLOURS[difference.verdict]
        axes.plot([100 * difference.low, 100 * difference.high], [row, row], color=colour, linewidth=2)
        axes.plot(100 * difference.mean, row, "o", color=colour)
        if len(difference.per_seed) > 1:
            seeds = 100 * np.array(difference.per_seed)
            axes.plot(seeds, np.full(len(seeds), row + 0.22), "o", color=colour, markersize=3, fillstyle="none")
    axes.set_yticks(range(len(rows)), [label(name) for name, _ in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"Difference in {metric}")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x", alpha=0.25)


def intervals(rows: Sequence[tuple[str, Difference]], metric: str) -> str:
    lines = max(label(name).count("\n") for name, _ in rows) + 1
    axes = new_axes(0.7 + len(rows) * (0.14 + 0.14 * lines))
    draw_intervals(axes, rows, metric)
    return as_data_url(axes)


def _legend(axes: Axes, names: Sequence[str]) -> None:
    """Under the plot, which grows to make room."""
    labels, figure = [label(name) for name in names], cast(Figure, axes.figure)
    figure.legend(axes.lines, labels, loc="outside lower center", ncols=2)
    figure.set_figheight(figure.get_figheight() + 0.09 * sum(each.count("\n") + 1 for each in labels))
    axes.grid(alpha=0.25)


def training(curves: Mapping[str, Sequence[Mapping[int, float]]], metric: str) -> str:
    """For each model, each seed's values by iteration. The band spans the seeds."""
    axes = new_axes()
    for index, seeds in enumerate(curves.values()):
        iterations = sorted(set.intersection(*map(set, seeds)))
        values = np.array([[each[at] for at in iterations] for each in seeds])
        colour = COLOURS[index % len(COLOURS)]
        dashes = "-" if index < len(COLOURS) else "--"
        axes.plot(
            iterations, values.mean(axis=0), dashes, color=colour, marker="o", markersize=3 * (len(iterations) < 30)
        )
        if len(curves) <= MOST_BANDS:
            axes.fill_between(iterations, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel="Iteration", ylabel=metric, xlim=(0, None))
    _legend(axes, list(curves))
    return as_data_url(axes)


def precision_recall(recalls: np.ndarray, curves: Mapping[str, tuple[int, bool, np.ndarray]]) -> str:
    """For each setup: its model's colour, whether it is dashed, and the precisions."""
    axes = new_axes()
    for colour, dashed, precision in curves.values():
        axes.plot(recalls, precision, "--" if dashed else "-", color=COLOURS[colour % len(COLOURS)], linewidth=1.3)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    _legend(axes, list(curves))
    return as_data_url(axes)
