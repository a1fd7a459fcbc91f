"""The pictures of the simulation, and those that explain the losses."""

import itertools
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm, to_hex
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Rectangle
from matplotlib.ticker import FormatStrFormatter

from ciou_plugin.experiments.simulate.cases import CENTRE, LOSSES, RATES, Simulation, losses_for, trace
from ciou_plugin.files import replacing
from ciou_plugin.ops.loss_module import BoxLoss
from ciou_plugin.ops.loss_table import NamedLoss
from ciou_plugin.reporting import plots

DPI = 100
COLOURS = dict(zip(LOSSES, itertools.cycle(to_hex(colormaps["tab10"](at)) for at in (7, 1, 2, 0, 3, 4, 5, 6, 8, 9))))
COLUMNS = 5  # of panels, one for each loss
TARGET = np.array([CENTRE, CENTRE, 1, 1])
ANIMATED_START = np.array([CENTRE + 2.2, CENTRE + 1.7, 0.6, 1.3])
STEPS_IN_A_FRAME = 4
OFFSETS = "x from the target", "y from the target"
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


def _losses(boxes: np.ndarray, loss: NamedLoss) -> np.ndarray:
    """Against TARGET, for boxes whose centre x, centre y, width and height lie along the first axis."""
    pred, target = (torch.from_numpy(np.concatenate([b[:2] - b[2:] / 2, b[:2] + b[2:] / 2])) for b in (boxes, TARGET))
    pred = pred.movedim(0, -1)
    return BoxLoss(loss.kind, **loss.settings)(pred, target.expand_as(pred)).numpy()


def _rows(count: int) -> int:
    return -(-count // COLUMNS)


def _panels(figure: FigureBase, titles: list[str], across: str = "", up: str = "") -> list[Axes]:
    """A square panel for each title, in rows."""
    panels = list(figure.subplots(_rows(len(titles)), COLUMNS, sharex=True, sharey=True, squeeze=False).flat)
    for axes, title in itertools.zip_longest(panels, titles):
        axes.set(title=title, aspect="equal", xlabel=across, ylabel=up, visible=title is not None)
        axes.label_outer()
    return panels[: len(titles)]


def _draw_box(axes: Axes, box: np.ndarray, colour: str) -> Rectangle:
    """With the outline of TARGET, on a panel with no axes."""
    axes.set_axis_off()
    axes.add_patch(Rectangle(tuple(TARGET[:2] - 0.5), 1, 1, edgecolor="black", fill=False))
    patch = Rectangle(tuple(box[:2] - box[2:] / 2), *box[2:], edgecolor=colour, facecolor=f"{colour}40")
    axes.add_patch(patch)
    return patch


def error_curves(simulation: Simulation) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    figure.suptitle(f"Error in {simulation.cases:,} cases, with {_direction(simulation.published)}")
    linear, logarithmic = figure.subplots(1, 2)
    for name, curve in simulation.curves.items():
        dashes = "--" if name == "ciou" else "-"  # it lies on DIoU
        for axes in (linear, logarithmic):
            axes.plot(curve / simulation.cases, dashes, color=COLOURS[name], label=LOSSES[name].title)
    linear.set(xlabel="Step", ylabel="Mean error", xlim=(0, len(RATES)), ylim=0)
    logarithmic.set(xlabel="Step", ylabel="The same, on a log scale", xlim=(0, len(RATES)), yscale="log")
    logarithmic.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    logarithmic.legend(loc="center left", bbox_to_anchor=(1.02, 0.5))
    return figure


def final_errors(simulation: Simulation) -> Figure:
    figure = Figure((10, 0.7 + 1.9 * _rows(len(simulation.surfaces))), layout="constrained")
    figure.suptitle(f"Final error by start point, with {_direction(simulation.published)}")
    errors = np.array(list(simulation.surfaces.values()))
    scale = LogNorm(errors.min(), errors.max())
    panels = _panels(figure, [LOSSES[name].title for name in simulation.surfaces], *OFFSETS)
    across, up = (simulation.points - CENTRE).T
    for axes, error in zip(panels, errors, strict=True):
        surface = axes.tripcolor(across, up, error, norm=scale, cmap="magma_r")
    figure.colorbar(surface, ax=panels, format="%g", label="Sum over a point's cases", pad=0.02)
    return figure


def loss_surfaces() -> Figure:
    figure = Figure((10, 1.4 + 3.8 * _rows(len(LOSSES))), layout="constrained")
    offsets, sides = np.meshgrid(*[np.linspace(-3, 3, 121)] * 2), np.meshgrid(*[np.linspace(0.05, 3, 119)] * 2)
    one, centre = np.ones_like(offsets[0]), np.full_like(sides[0], CENTRE)
    views = {
        "the place of a box of its size": (offsets, [CENTRE + offsets[0], CENTRE + offsets[1], one, one], OFFSETS),
        "the size of a box at its centre": (sides, [centre, centre, *sides], ("Width", "Height")),
    }
    for part, (view, (grid, boxes, labels)) in zip(figure.subfigures(2), views.items(), strict=True):
        part.suptitle(f"Loss against a unit square, by {view}")
        panels = _panels(part, [loss.title for loss in LOSSES.values()], *labels)
        # Without the rounding, a plateau that lies on a level is speckled.
        surfaces = [_losses(np.array(boxes), loss).round(9) for loss in LOSSES.values()]
        levels = np.arange(0, np.max(surfaces) + 0.1, 0.1).round(9)
        for axes, values in zip(panels, surfaces, strict=True):
            surface = axes.contourf(*grid, values, levels, cmap="viridis")
        part.colorbar(surface, ax=panels, label="Loss", pad=0.02)
    return figure


def factors() -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    for part, (title, pair) in zip(figure.subfigures(1, len(FACTORS)), FACTORS.items(), strict=True):
        part.suptitle(title)
        for axes, placed in zip(part.subplots(1, 2), pair, strict=True):
            box = np.add(placed, [CENTRE, CENTRE, 0, 0])
            _draw_box(axes, box, COLOURS["ciou"])
            lines = [f"{loss.title} {_losses(box, loss):.3f}" for loss in LOSSES.values()]
            axes.text(CENTRE + 0.5, CENTRE - 0.6, "\n".join(lines), ha="right", va="top", fontsize=8)
            axes.set(xlim=(CENTRE - 0.65, CENTRE + 0.55), ylim=(CENTRE - 1.9, CENTRE + 0.55), aspect="equal")
    return figure


def frames(published: bool) -> list[PIL.Image.Image]:
    """One box on its way to the target, under each loss."""
    paths = {name: trace(ANIMATED_START, TARGET, name, published) for name in losses_for(published)}
    boxes = np.vstack([TARGET, *paths.values()])
    low, high = (boxes[:, :2] - boxes[:, 2:] / 2).min() - 0.2, (boxes[:, :2] + boxes[:, 2:] / 2).max() + 0.2
    height = 0.3 + 2 * _rows(len(paths))
    figure = Figure((9, height), dpi=DPI)
    figure.subplots_adjust(0.01, 0.02, 0.99, 1 - 0.6 / height, wspace=0.08)
    canvas, heading, moving = FigureCanvasAgg(figure), figure.suptitle(""), {}
    for axes, name in zip(_panels(figure, [LOSSES[name].title for name in paths]), paths, strict=True):
        axes.set(xlim=(low, high), ylim=(low, high))
        moving[name] = _draw_box(axes, ANIMATED_START, COLOURS[name])
    pictures = []
    for step in range(0, len(RATES) + 1, STEPS_IN_A_FRAME):
        heading.set_text(f"Step {step}, with {_direction(published)}")
        for name, patch in moving.items():
            box = paths[name][step]
            patch.set_bounds(*(box[:2] - box[2:] / 2), *box[2:])
        canvas.draw()
        pictures.append(PIL.Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    return pictures
