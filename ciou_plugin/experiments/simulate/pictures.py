"""The pictures of the simulation, and those that explain the losses."""

import itertools
import math
from collections.abc import Collection, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS, LogNorm, to_rgba
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Rectangle

from ciou_plugin.data.boxes import to_xywh
from ciou_plugin.experiments.simulate.cases import CENTRE, LOSSES, RATES, Simulation, trace
from ciou_plugin.ops.loss_module import BoxLoss
from ciou_plugin.ops.loss_table import NamedLoss
from ciou_plugin.reporting import plots

COLOURS = dict(zip(LOSSES, itertools.cycle(TABLEAU_COLORS)))
COLUMNS = 5  # of panels, one for each loss
TARGET = np.array([0.0, 0.0, 1.0, 1.0])
ANIMATED_START = np.array([2.2, 1.7, 0.6, 1.3])
STEPS_IN_A_FRAME = 4
OFFSETS = "x from the target", "y from the target"
# For each factor, two boxes that differ in it and are alike in the factors before it.
FACTORS: dict[str, list[tuple[float, ...]]] = {
    "Overlap S": [(0, 0, 0.9, 0.9), (0, 0, 0.5, 0.5)],
    "Centre distance D": [(0, 0, 0.5, 0.5), (0.24, 0.24, 0.5, 0.5)],
    "Aspect ratio V": [(0, 0, 0.3**0.5, 0.3**0.5), (0, 0, 0.96, 0.3 / 0.96)],
}


def _direction(simulation: Simulation) -> str:
    return "the authors' directions" if simulation.published else "true gradients"


def _losses(box: Any, loss: NamedLoss) -> np.ndarray:
    """Against TARGET, for a centre x, a centre y, a width and a height, each a number or a grid of them."""
    x, y, w, h = np.broadcast_arrays(*box)
    pred = torch.from_numpy(np.stack([x - w / 2, y - h / 2, x + w / 2, y + h / 2], axis=-1))
    return BoxLoss(loss.kind, **loss.settings)(pred, pred.new_tensor([-0.5, -0.5, 0.5, 0.5]).expand_as(pred)).numpy()


def _rows(panels: Sized) -> int:
    return math.ceil(len(panels) / COLUMNS)


def _panels(figure: FigureBase, names: Collection[str], across: str = "", up: str = "") -> list[Axes]:
    """A square panel for each of these losses, in rows."""
    panels = list(figure.subplots(_rows(names), COLUMNS, sharex=True, sharey=True).flat)
    for axes, name in itertools.zip_longest(panels, names):
        axes.set(title=name and LOSSES[name].title, aspect="equal", xlabel=across, ylabel=up, visible=bool(name))
        axes.label_outer()
    return panels[: len(names)]


def _draw_box(axes: Axes, box: Any, colour: str) -> Rectangle:
    """With the outline of TARGET, on a panel with no axes."""
    axes.set_axis_off()
    axes.add_patch(Rectangle((-0.5, -0.5), 1, 1, edgecolor="black", fill=False))
    x, y, w, h = box
    patch = Rectangle((x - w / 2, y - h / 2), w, h, edgecolor=colour, facecolor=to_rgba(colour, 0.25))
    axes.add_patch(patch)
    return patch


def error_curves(simulation: Simulation, path: Path) -> None:
    with plots.saved(path, 10, 3.8) as figure:
        figure.suptitle(f"Error in {simulation.cases:,} cases, with {_direction(simulation)}")
        linear, logarithmic = figure.subplots(1, 2, subplot_kw={"xlabel": "Step", "xlim": (0, len(RATES))})
        for axes, (name, curve) in itertools.product((linear, logarithmic), simulation.curves.items()):
            dashes = "--" if name == "ciou" else "-"  # it lies on DIoU
            axes.plot(curve / simulation.cases, dashes, color=COLOURS[name], label=LOSSES[name].title)
        linear.set(ylabel="Mean error", ylim=0)
        logarithmic.set(ylabel="The same, on a log scale", yscale="log")
        logarithmic.yaxis.set_major_formatter("{x:g}")
        logarithmic.legend(loc="center left", bbox_to_anchor=(1.02, 0.5))


def final_errors(simulation: Simulation, path: Path) -> None:
    errors = np.array(list(simulation.surfaces.values()))
    scale, (across, up) = LogNorm(errors.min(), errors.max()), (simulation.points - CENTRE).T
    with plots.saved(path, 10, 0.7 + 1.9 * _rows(errors)) as figure:
        figure.suptitle(f"Final error by start point, with {_direction(simulation)}")
        panels = _panels(figure, simulation.surfaces, *OFFSETS)
        for axes, error in zip(panels, errors, strict=True):
            surface = axes.tripcolor(across, up, error, norm=scale, cmap="magma_r")
        figure.colorbar(surface, ax=panels, format="%g", label="Sum over a point's cases", pad=0.02)


def loss_surfaces(_: Simulation, path: Path) -> None:
    offsets, sides = np.meshgrid(*[np.linspace(-3, 3, 121)] * 2), np.meshgrid(*[np.linspace(0.05, 3, 119)] * 2)
    views = {
        "the place of a box of its size": (offsets, [*offsets, 1, 1], OFFSETS),
        "the size of a box at its centre": (sides, [0, 0, *sides], ("Width", "Height")),
    }
    with plots.saved(path, 10, 1.4 + 3.8 * _rows(LOSSES)) as figure:
        for part, (view, (grid, boxes, labels)) in zip(figure.subfigures(2), views.items(), strict=True):
            part.suptitle(f"Loss against a unit square, by {view}")
            panels = _panels(part, LOSSES, *labels)
            # Without the rounding, a plateau that lies on a level is speckled.
            surfaces = [_losses(boxes, loss).round(9) for loss in LOSSES.values()]
            levels = np.arange(0, np.max(surfaces) + 0.1, 0.1).round(9)
            for axes, values in zip(panels, surfaces, strict=True):
                surface = axes.contourf(*grid, values, levels, cmap="viridis")
            part.colorbar(surface, ax=panels, label="Loss", pad=0.02)


def factors(_: Simulation, path: Path) -> None:
    with plots.saved(path, 9, 3.4) as figure:
        for part, (title, pair) in zip(figure.subfigures(1, len(FACTORS)), FACTORS.items(), strict=True):
            part.suptitle(title)
            for axes, box in zip(part.subplots(1, 2), pair, strict=True):
                _draw_box(axes, box, COLOURS["ciou"])
                lines = [f"{loss.title} {_losses(box, loss):.3f}" for loss in LOSSES.values()]
                axes.text(0.5, -0.6, "\n".join(lines), ha="right", va="top", fontsize=8)
                axes.set(xlim=(-0.65, 0.55), ylim=(-1.9, 0.55), aspect="equal")


@plots.styled()
def regression(simulation: Simulation, path: Path) -> None:
    """An animation of one box on its way to the target, under each loss."""
    traces = [trace(ANIMATED_START, TARGET, name, simulation.published) for name in simulation.curves]
    boxes = np.array([to_xywh(each, "cxcywh") for each in traces])  # losses x steps x 4
    limits = boxes[..., :2].min() - 0.2, (boxes[..., :2] + boxes[..., 2:]).max() + 0.2
    height = 0.3 + 2 * _rows(boxes)
    figure = Figure((9, height))
    figure.subplots_adjust(0.01, 0.02, 0.99, 1 - 0.6 / height, wspace=0.08)
    patches = []
    for axes, name in zip(_panels(figure, simulation.curves), simulation.curves, strict=True):
        axes.set(xlim=limits, ylim=limits)
        patches.append(_draw_box(axes, ANIMATED_START, COLOURS[name]))
    with PillowWriter(fps=10).saving(figure, path, dpi=100) as animation:
        for step in range(0, len(RATES) + 1, STEPS_IN_A_FRAME):
            figure.suptitle(f"Step {step}, with {_direction(simulation)}")
            for patch, box in zip(patches, boxes[:, step], strict=True):
                patch.set_bounds(*box)
            animation.grab_frame()


PICTURES = {
    "error_curves.png": error_curves,
    "final_errors.png": final_errors,
    "loss_surfaces.png": loss_surfaces,
    "factors.png": factors,
    "regression.gif": regression,
}
