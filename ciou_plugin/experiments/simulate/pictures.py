"""The pictures of the simulation, and those that explain the losses."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import PIL.Image
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FormatStrFormatter

from ciou_plugin.experiments.simulate.cases import CENTRE, LOSSES, RATES, Loss, Simulation, trace
from ciou_plugin.files import replacing
from ciou_plugin.ops.geometry.losses import loss as loss_of_corners
from ciou_plugin.reporting import plots

DPI = 100
COLOURS = dict(zip(LOSSES, (plots.COLOURS[at] for at in (7, 1, 2, 0, 3)), strict=True))
TARGET = np.array([CENTRE, CENTRE, 1, 1])
ANIMATED_START = np.array([CENTRE + 2.2, CENTRE + 1.7, 0.6, 1.3])
STEPS_IN_A_FRAME = 4
# For each factor, two boxes that differ in it and are alike in the factors before it.
FACTORS: dict[str, list[tuple[float, ...]]] = {
    "Overlap S": [(0, 0, 0.9, 0.9), (0, 0, 0.5, 0.5)],
    "Centre distance D": [(0, 0, 0.5, 0.5), (0.24, 0.24, 0.5, 0.5)],
    "Aspect ratio V": [(0, 0, 0.3**0.5, 0.3**0.5), (0, 0, 0.96, 0.3 / 0.96)],
}


def draw_all(simulation: Simulation, folder: Path) -> list[Path]:
    with plots.styled():
        figures = {
            "error_curves.png": error_curves(simulation),
            "final_errors.png": final_errors(simulation),
            "loss_surfaces.png": loss_surfaces(),
            "factors.png": factors(),
        }
        for name, figure in figures.items():
            with replacing(folder / name) as draft:
                figure.savefig(draft, format="png", dpi=DPI)
        first, *rest = frames(simulation.published)
    with replacing(folder / "regression.gif") as draft:
        first.save(draft, "GIF", save_all=True, append_images=rest, duration=[800, *[100] * len(rest)], loop=0)
    return [folder / name for name in (*figures, "regression.gif")]


def _direction(published: bool) -> str:
    return "the authors' directions" if published else "true gradients"


def _losses(boxes: np.ndarray, loss: Loss) -> np.ndarray:
    """Against TARGET, for boxes whose centre x, centre y, width and height lie along the first axis."""
    pred, target = (torch.from_numpy(np.concatenate([b[:2] - b[2:] / 2, b[:2] + b[2:] / 2])) for b in (boxes, TARGET))
    return loss_of_corners(pred.unbind(), target.unbind(), loss.kind, loss.gate).numpy()


def _rectangle(axes: Axes, box: np.ndarray, colour: str, fill: bool = True) -> Rectangle:
    patch = Rectangle(tuple(box[:2] - box[2:] / 2), *box[2:], edgecolor=colour, facecolor=f"{colour}40", fill=fill)
    axes.add_patch(patch)
    return patch


def error_curves(simulation: Simulation) -> Figure:
    figure = Figure((9, 3.3), layout="constrained")
    figure.suptitle(f"Error in {simulation.cases:,} cases, with {_direction(simulation.published)}")
    linear, logarithmic = figure.subplots(1, 2)
    for name, curve in simulation.curves.items():
        dashes = "--" if name == "ciou" else "-"  # it lies on DIoU
        for axes in (linear, logarithmic):
            axes.plot(curve / simulation.cases, dashes, color=COLOURS[name], label=LOSSES[name].title)
    linear.set(xlabel="Step", ylabel="Mean error", xlim=(0, len(RATES)), ylim=0)
    logarithmic.set(xlabel="Step", ylabel="The same, on a log scale", xlim=(0, len(RATES)), yscale="log")
    logarithmic.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    logarithmic.legend(loc="lower left")
    return figure


def final_errors(simulation: Simulation) -> Figure:
    figure = Figure((10, 2.6), layout="constrained")
    figure.suptitle(f"Final error by start point, with {_direction(simulation.published)}")
    errors = np.array(list(simulation.surfaces.values()))
    scale = LogNorm(errors.min(), errors.max())
    panels = figure.subplots(1, len(LOSSES), sharey=True)
    for axes, loss, error in zip(panels, LOSSES.values(), errors, strict=True):
        surface = axes.tripcolor(*(simulation.points - CENTRE).T, error, norm=scale, cmap="magma_r")
        axes.set(title=loss.title, aspect="equal", xlabel="x from the target")
    panels[0].set(ylabel="y from the target")
    figure.colorbar(surface, ax=panels, format="%g", label="Sum over a point's cases", pad=0.02)
    return figure


def loss_surfaces() -> Figure:
    figure = Figure((10, 5), layout="constrained")
    figure.suptitle(
        "Loss against a unit square: by the place of a box of its size, and by the size of one at its centre"
    )
    offsets, sides = np.meshgrid(*[np.linspace(-3, 3, 121)] * 2), np.meshgrid(*[np.linspace(0.05, 3, 119)] * 2)
    one, centre = np.ones_like(offsets[0]), np.full_like(sides[0], CENTRE)
    views = [
        (offsets, [CENTRE + offsets[0], CENTRE + offsets[1], one, one], "x from the target", "y from the target", 2.0),
        (sides, [centre, centre, *sides], "Width", "Height", 1.9),
    ]
    for panels, (grid, boxes, across, up, top) in zip(
        figure.subplots(2, len(LOSSES), sharey="row"), views, strict=True
    ):
        for axes, loss in zip(panels, LOSSES.values(), strict=True):
            values = _losses(np.array(boxes), loss).round(9)  # or rounding speckles a plateau that lies on a level
            surface = axes.contourf(*grid, values, np.arange(0, top + 0.05, 0.1).round(9), cmap="viridis")
            axes.set(title=loss.title, aspect="equal", xlabel=across)
        panels[0].set(ylabel=up)
        figure.colorbar(surface, ax=panels, label="Loss", pad=0.02)
    return figure


def factors() -> Figure:
    figure = Figure((9, 2.6), layout="constrained")
    for part, (title, pair) in zip(figure.subfigures(1, len(FACTORS)), FACTORS.items(), strict=True):
        part.suptitle(title)
        for axes, placed in zip(part.subplots(1, 2), pair, strict=True):
            box = np.add(placed, [CENTRE, CENTRE, 0, 0])
            _rectangle(axes, TARGET, "#000000", fill=False)
            _rectangle(axes, box, COLOURS["ciou"])
            lines = [f"{loss.title} {_losses(box, loss):.3f}" for loss in LOSSES.values()]
            axes.text(CENTRE + 0.5, CENTRE - 0.6, "\n".join(lines), ha="right", va="top", fontsize=8)
            axes.set(xlim=(CENTRE - 0.65, CENTRE + 0.55), ylim=(CENTRE - 1.4, CENTRE + 0.55), aspect="equal")
            axes.set_axis_off()
    return figure


def frames(published: bool) -> list[PIL.Image.Image]:
    """One box on its way to the target, under each loss."""
    paths = {name: trace(ANIMATED_START, TARGET, loss, published) for name, loss in LOSSES.items()}
    boxes = np.vstack([TARGET, *paths.values()])
    low, high = (boxes[:, :2] - boxes[:, 2:] / 2).min() - 0.2, (boxes[:, :2] + boxes[:, 2:] / 2).max() + 0.2
    figure = Figure((9, 2.3), dpi=DPI)
    figure.subplots_adjust(0.01, 0.02, 0.99, 0.78, wspace=0.08)
    canvas, heading, moving = FigureCanvasAgg(figure), figure.suptitle(""), {}
    for axes, (name, loss) in zip(figure.subplots(1, len(LOSSES)), LOSSES.items(), strict=True):
        axes.set(title=loss.title, xlim=(low, high), ylim=(low, high), aspect="equal")
        axes.set_axis_off()
        _rectangle(axes, TARGET, "#000000", fill=False)
        moving[name] = _rectangle(axes, ANIMATED_START, COLOURS[name])
    pictures = []
    for step in range(0, len(RATES) + 1, STEPS_IN_A_FRAME):
        heading.set_text(f"Step {step}, with {_direction(published)}")
        for name, patch in moving.items():
            box = paths[name][step]
            patch.set_bounds(*(box[:2] - box[2:] / 2), *box[2:])
        canvas.draw()
        pictures.append(PIL.Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    return pictures
