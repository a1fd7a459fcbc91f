"""The regression cases of Zheng et al., "Distance-IoU Loss" (arXiv 1911.08287), run for each loss."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from ciou_plugin.experiments.simulate.descent import PUBLISHED, descent_for
from ciou_plugin.ops import loss_table
from ciou_plugin.ops.loss_table import check_settings, has_running_mean
from ciou_plugin.progress import track

LOSSES = {name.replace("-", "_"): loss for name, loss in loss_table.LOSSES.items()}  # by their keys in simulation.json
CENTRE, RADIUS = 10.0, 3.0
ASPECTS = (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)
AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
START_SIDES = np.sqrt([(area * aspect, area / aspect) for area in AREAS for aspect in ASPECTS])
TARGETS = np.array([(CENTRE, CENTRE, aspect**0.5, aspect**-0.5) for aspect in ASPECTS])
RATES = np.repeat([0.1, 0.01, 0.001], [160, 20, 20])
POINTS_AT_ONCE = 200


@dataclass(frozen=True)
class Simulation:
    """An error is |x − x'| + |y − y'| + |w − w'| + |h − h'| between a box and its target."""

    published: bool
    cases: int
    points: np.ndarray  # the centres at which boxes start
    curves: dict[str, np.ndarray]  # for each loss, the total error at the start and after each step
    surfaces: dict[str, np.ndarray]  # for each loss, the final error of all cases that start at each point


def losses_for(published: bool) -> list[str]:
    """The authors derived directions for their own paper's losses only."""
    theirs = [name for name, loss in LOSSES.items() if loss.kind in PUBLISHED and "power" not in loss.settings]
    return theirs if published else list(LOSSES)


def simulate(count: int, published: bool) -> Simulation:
    """Run every case that starts at `count` points. The result does not depend on the number of cores."""
    # The points spread evenly, like a sunflower's seeds. The paper's are random, with no stated seed.
    numbers = np.arange(count) + 0.5
    radius, angle = RADIUS * np.sqrt(numbers / count), numbers * np.pi * (3 - np.sqrt(5))
    points = CENTRE + np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])
    parts = np.split(points, range(POINTS_AT_ONCE, count, POINTS_AT_ONCE))
    pool, curves, surfaces = ThreadPoolExecutor(), {}, {}
    try:
        running = {name: pool.map(partial(_run, name, published), parts) for name in losses_for(published)}
        for name in track(running, "Simulating"):
            totals, finals = zip(*running[name], strict=True)
            curves[name], surfaces[name] = np.sum(totals, axis=0), np.concatenate(finals)
    finally:
        pool.shutdown(cancel_futures=True)
    return Simulation(published, count * len(START_SIDES) * len(TARGETS), points, curves, surfaces)


def descend(boxes: np.ndarray, target: np.ndarray, name: str, published: bool, rates: np.ndarray = RATES) -> np.ndarray:
    """Move `boxes` in place by one step for each rate. Returns their total error at the start and after each."""
    loss = LOSSES[name]
    settings = check_settings(loss.kind, **loss.settings)
    mean = 1.0 if has_running_mean(loss.kind, settings) else None  # 200 steps would move it by 2% at most
    return descent_for(loss.kind, published)(boxes, target, rates, settings, mean)


def _run(name: str, published: bool, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    curve, final = np.zeros(len(RATES) + 1), np.zeros(len(points))
    for target in TARGETS:
        boxes = np.hstack([np.repeat(points, len(START_SIDES), axis=0), np.tile(START_SIDES, (len(points), 1))])
        curve += descend(boxes, target, name, published)
        final += np.abs(boxes - target).reshape(len(points), -1).sum(axis=1)
    return curve, final


def trace(start: np.ndarray, target: np.ndarray, name: str, published: bool) -> np.ndarray:
    """One box at the start and after each step."""
    path = np.full((len(RATES) + 1, 4), start, np.float64)
    for step in range(len(RATES)):
        descend(path[step + 1 :], target, name, published, RATES[step : step + 1])  # and all later rows
    return path
