"""Pictures of one detector: its training, its precision against its recall, and the classes that it confuses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ciou_plugin.evaluation.operating_point import Ranking
from ciou_plugin.reporting import plots

MOST_CLASSES = 20  # that a confusion matrix names


def training(path: Path, validations: Sequence[Any], steps: Sequence[Mapping[str, float]] = ()) -> None:
    """From the lists of a run's history.json."""
    with plots.saved(path, 2 * plots.WIDTH, 3.6) as figure:
        left, right = figure.subplots(1, 2)
        for name in (name for name in (steps[-1] if steps else ()) if name not in ("iteration", "seconds")):
            points = [(entry["iteration"], entry[name]) for entry in steps if name in entry]
            left.plot(*zip(*points, strict=True), ".-", markersize=2, linewidth=1, label=plots.label(name))
        iterations = [entry["iteration"] for entry in validations]
        for iou_type in ("bbox", "segm"):
            for metric in ("AP", "AP50") if validations and iou_type in validations[0] else ():
                values = [100 * (entry[iou_type][metric] or 0) for entry in validations]
                right.plot(iterations, values, "o-", markersize=4, label=f"{iou_type} {metric}")
        for axes, title in ((left, "Training losses"), (right, "AP on the validation split")):
            axes.set(title=title, xlabel="Iteration", xlim=(0, None), ylim=(0, None))
            _legend(axes, axes.lines)


def precision_recall(path: Path, ranking: Ranking, classes: Sequence[str], cut: float) -> None:
    """The classes with the most objects are coloured and named, with a dot at `cut`. The others are grey."""
    objects = ranking.objects.sum(axis=1)
    with plots.saved(path, 1.5 * plots.WIDTH, 4) as figure:
        axes, named = figure.subplots(), list[Any]()
        for label in np.argsort(-objects, kind="stable")[: np.count_nonzero(objects)]:
            true = np.cumsum(ranking.true[rows := ranking.labels == label])
            curve = true / objects[label], true / np.arange(1, len(true) + 1)
            if len(named) < len(plots.COLOURS) - 1:
                last = np.flatnonzero(ranking.scores[rows] >= cut)[-1:].tolist()
                name = plots.label(f"{classes[label]} ({objects[label]:,})")
                named += axes.plot(*curve, "o-", markevery=last, clip_on=False, label=name)
            else:
                axes.plot(*curve, color="0.85", linewidth=0.6, zorder=1)
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.set_title("At IoU 0.5, with a dot at the operating point")
        _legend(axes, named, "Class (objects)")


def confusion(path: Path, counts: np.ndarray, classes: Sequence[str]) -> None:
    """`counts` is true classes x detected classes, each followed by none. Colours are shares of a row."""
    shown = np.sort(np.argsort(-counts[:-1].sum(axis=1), kind="stable")[:MOST_CLASSES])
    names = [plots.label(classes[label]) for label in shown] + ["(other classes)"] * (len(classes) > len(shown))
    place = np.full(len(counts), len(shown))
    place[shown], place[-1] = range(len(shown)), len(names)
    joined = np.zeros((len(names) + 1,) * 2, int)
    np.add.at(joined, np.ix_(place, place), counts)
    shares, side = joined / np.maximum(joined.sum(axis=1, keepdims=True), 1), 3.5 + 0.3 * len(joined)
    with plots.saved(path, side, side) as figure:
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(joined):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, joined[row, column], ha="center", va="center", color=colour, fontsize=8)
        axes.set_xticks(range(len(joined)), [*names, "(missed)"], rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(joined)), [*names, "(no object)"])
        axes.set(xlabel="Detected as", ylabel="True class", title="Boxes at the operating point")


def _legend(axes: Axes, lines: Sequence[Any], title: str | None = None) -> None:
    axes.grid(alpha=0.25)
    labels = [f" {line.get_label()}" for line in lines]  # Matplotlib would hide one that starts with "_"
    axes.legend(lines, labels, title=title, loc="upper left", bbox_to_anchor=(1, 1))
