"""The style of all plots, and the plots of one detector. None uses pyplot's state, and labels are plain text."""

import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ciou_plugin.evaluation.interval import Difference
from ciou_plugin.evaluation.operating_point import Ranking
from ciou_plugin.files import replacing
from ciou_plugin.reporting.tables import one_line

COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")  # Okabe and Ito
VERDICT_COLOURS = {"better": "#00795a", "worse": "#b84a00", "no clear difference": "#555555"}
WIDTH = 4.6  # inches: the text stays legible on a phone
LABEL_WIDTH = 26  # characters
MOST_CLASSES = 20  # that a plot names
RECALL_AXES: dict[str, Any] = {"xlabel": "Recall", "ylabel": "Precision", "xlim": (0, 1), "ylim": (0, 1.02)}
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


def label(text: str) -> str:
    wrapped = textwrap.fill(one_line(text), LABEL_WIDTH, max_lines=3, placeholder="…")
    return f" {wrapped}" if wrapped.startswith("_") else wrapped  # which a legend would leave out


def draw_intervals(axes: Axes, rows: Mapping[str, Difference], metric: str) -> None:
    """Each difference as a point with its interval, and each seed's own as a small ring."""
    axes.axvline(0, color="black", linewidth=0.8)
    for row, difference in enumerate(rows.values()):
        colour = VERDICT_COLOURS[difference.verdict]
        axes.plot([100 * difference.low, 100 * difference.high], [row, row], color=colour, linewidth=2)
        axes.plot(100 * difference.mean, row, "o", color=colour)
        if len(difference.per_seed) > 1:
            seeds = 100 * np.array(difference.per_seed)
            axes.plot(seeds, np.full(len(seeds), row + 0.22), "o", color=colour, markersize=3, fillstyle="none")
    axes.set_yticks(range(len(rows)), list(map(label, rows)))
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"Difference in {metric}")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x", alpha=0.25)


def _finish(axes: Axes, legend_title: str | None = None, **settings: Any) -> None:
    axes.set(**settings)
    axes.grid(alpha=0.25)
    axes.legend(*axes.get_legend_handles_labels(), title=legend_title, loc="upper left", bbox_to_anchor=(1, 1))


def training(path: Path, validations: Sequence[Any], steps: Sequence[Any]) -> None:
    """The losses and the AP, from the lists of a run's history.json."""
    with saved(path, 2 * WIDTH, 3.6) as figure:
        left, right = figure.subplots(1, 2)
        for name in dict.fromkeys(name for entry in steps for name in entry if "loss" in name):
            points = [(entry["iteration"], entry[name]) for entry in steps if name in entry]
            left.plot(*np.transpose(points), ".-", markersize=2, linewidth=1, label=label(name))
        for kind, metric in product(("bbox", "segm"), ("AP", "AP50")):
            scored = [entry for entry in validations if kind in entry]
            if points := [(entry["iteration"], 100 * (entry[kind][metric] or 0)) for entry in scored]:
                right.plot(*np.transpose(points), "o-", markersize=4, label=f"{kind} {metric}")
        for axes, title in ((left, "Training losses"), (right, "AP on the validation split")):
            _finish(axes, title=title, xlabel="Iteration", xlim=(0, None), ylim=(0, None))


def precision_recall(path: Path, ranking: Ranking, classes: Sequence[str], cut: float) -> None:
    """The classes with the most objects are coloured and named, with a dot at `cut`. The others are grey."""
    objects = ranking.objects.sum(axis=1)
    with saved(path, 1.5 * WIDTH, 4) as figure:
        axes = figure.subplots()
        for place, at in enumerate(np.argsort(-objects, kind="stable")[: np.count_nonzero(objects)], 1):
            true = np.cumsum(ranking.true[rows := ranking.labels == at])
            curve = true / objects[at], true / np.arange(1, len(true) + 1)
            if place < len(COLOURS):
                last = np.flatnonzero(ranking.scores[rows] >= cut)[-1:].tolist()
                name = label(f"{classes[at]} ({objects[at]:,})")
                axes.plot(*curve, "o-", markevery=last, clip_on=False, label=name)
            else:
                axes.plot(*curve, color="0.85", linewidth=0.6, zorder=1)
        _finish(axes, "Class (objects)", title="At IoU 0.5, with a dot at the operating point", **RECALL_AXES)


def confusion(path: Path, counts: np.ndarray, classes: Sequence[str]) -> None:
    """`counts` is true classes x detected classes, each followed by none. Colours are shares of a row."""
    shown = np.sort(np.argsort(-counts[:-1].sum(axis=1), kind="stable")[:MOST_CLASSES])
    names = [label(classes[at]) for at in shown] + ["(other classes)"] * (len(classes) > len(shown))
    place = np.full(len(counts), len(shown))
    place[shown], place[-1] = range(len(shown)), len(names)
    joined = np.zeros((len(names) + 1,) * 2, int)
    np.add.at(joined, np.ix_(place, place), counts)
    shares, side = joined / np.maximum(joined.sum(axis=1, keepdims=True), 1), 3.5 + 0.3 * len(joined)
    with saved(path, side, side) as figure:
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(joined):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, joined[row, column], ha="center", va="center", color=colour, fontsize=8)
        axes.set_xticks(range(len(joined)), [*names, "(missed)"], rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(joined)), [*names, "(no object)"])
        axes.set(xlabel="Detected as", ylabel="True class", title="Boxes at the operating point")
