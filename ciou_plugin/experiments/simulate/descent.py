"""Moving boxes to a target, step by step, in a kernel built on the losses' own geometry and gradient.

Boxes here are centre x, centre y, width, height. A step is B ← B + rate · (2 − IoU) · g, with g the direction that
lowers the loss.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from ciou_plugin.ops.backends.binding import formula
from ciou_plugin.ops.backends.cpu.compiling import geometry, inlined, kernel
from ciou_plugin.ops.backends.cpu.lanes import WIDTH, load_boxes, load_column, spread, store_rows, total, where
from ciou_plugin.ops.geometry.terms import RIGHT_ANGLE, Box, Values
from ciou_plugin.ops.loss_table import Settings

penalty_grad: Any = None  # each kernel gets its own two
direction: Any = None


@inlined
def _corners(box: Box) -> Box:
    x, y, w, h = box
    return x - 0.5 * w, y - 0.5 * h, x + 0.5 * w, y + 0.5 * h


@inlined
def _iou(a: Box, b: Box) -> Values:
    x, y = geometry.loss_axes(a, b)
    return geometry.overlap_of(x, y)[0]


@inlined
def _true_direction(a: Box, b: Box, penalty_grad: Any, settings: Settings) -> Box:
    x1, y1, x2, y2 = geometry.loss_gradient(a, b, penalty_grad, settings)
    return -(x1 + x2), -(y1 + y2), 0.5 * (x1 - x2), 0.5 * (y1 - y2)


@inlined
def _outside(a: Box, b: Box) -> Box:
    """For each edge of `a`, 1 where it lies outside `b`'s, else 0."""
    one = spread(1.0, a[0])
    return (
        where(a[0] < b[0], one, 0.0),
        where(a[1] < b[1], one, 0.0),
        where(a[2] > b[2], one, 0.0),
        where(a[3] > b[3], one, 0.0),
    )


@inlined
def _published_iou(a: Box, b: Box, penalty_grad: Any, settings: Settings) -> Box:
    """The authors' hand-derived directions start from this one. docs/losses.md sets them against the gradient."""
    x, y, w, h = _true_direction(a, b, geometry.iou_penalty_grad, settings)
    return x, y, 2.0 * w, 2.0 * h


@inlined
def _published_giou(a: Box, b: Box, penalty_grad: Any, settings: Settings) -> Box:
    """The intersection's sides are not floored at 0, so boxes that are apart get a spurious one."""
    x, y = geometry.axes(a, b)
    per_area = 1.0 / (x.enclosing * y.enclosing)
    filled = (x.side * y.side + x.target_side * y.target_side - x.shared * y.shared) * per_area
    left, top, right, bottom = _outside(a, b)
    # The derivatives by an edge that moves outwards: one outside the target's edge, and one inside it.
    out_x, in_x = (y.side - filled * y.enclosing) * per_area, (y.side - y.shared) * per_area
    out_y, in_y = (x.side - filled * x.enclosing) * per_area, (x.side - x.shared) * per_area
    g = _published_iou(a, b, penalty_grad, settings)
    return (
        g[0] + (right - left) * (out_x - in_x),
        g[1] + (bottom - top) * (out_y - in_y),
        g[2] + ((right + left) * (out_x - in_x) + 2.0 * in_x),
        g[3] + ((bottom + top) * (out_y - in_y) + 2.0 * in_y),
    )


@inlined
def _published_diou(a: Box, b: Box, penalty_grad: Any, settings: Settings) -> Box:
    """The enclosing box's part has the opposite sign to the gradient's, and pulls the centre harder."""
    x, y = geometry.axes(a, b)
    w, h = x.enclosing, y.enclosing
    pull = 2.0 / (w * w + h * h)
    push = pull * geometry.distance_of(x, y)
    left, top, right, bottom = _outside(a, b)
    wider, taller = 0.5 * (left + right), 0.5 * (top + bottom)
    g = _published_iou(a, b, penalty_grad, settings)
    return (
        g[0] - (pull * x.offset + push * (w + h) * (right - left)),
        g[1] - (pull * y.offset + push * (w + h) * (bottom - top)),
        g[2] + push * (w * where(wider >= 1.0, -1.0, wider) + h * wider),
        g[3] + push * (w * taller + h * where(taller >= 1.0, -1.0, taller)),
    )


@inlined
def _published_ciou(a: Box, b: Box, penalty_grad: Any, settings: Settings) -> Box:
    """Without the gradient's factor 1 / (w² + h²)."""
    x, y = geometry.axes(a, b)
    alpha = geometry.aspect_of(x, y, _iou(a, b), settings.aspect_gate)[1]
    turn = geometry.with_sign(geometry.wider(x, y), alpha * geometry.aspect_angle(x, y) * (2.0 / RIGHT_ANGLE))
    g = _published_diou(a, b, penalty_grad, settings)
    return g[0], g[1], g[2] - turn * y.side, g[3] + turn * x.side


PUBLISHED = {"iou": _published_iou, "giou": _published_giou, "diou": _published_diou, "ciou": _published_ciou}


@inlined
def _error(box: Box, goal: Box) -> Values:
    return abs(box[0] - goal[0]) + abs(box[1] - goal[1]) + abs(box[2] - goal[2]) + abs(box[3] - goal[3])


def _descend(boxes: Any, target: Any, rates: Any, settings: Settings, mean: float | None) -> Any:
    errors, ones = np.zeros(len(rates) + 1), np.ones(WIDTH)
    for row in range(0, len(boxes), WIDTH):
        box = load_boxes(boxes, 4 * row)
        real = load_column(ones, max(row + WIDTH - len(boxes), 0))[0] > 0.0  # false past the last row
        like = box[0]
        goal = spread(target[0], like), spread(target[1], like), spread(target[2], like), spread(target[3], like)
        b = _corners(goal)
        errors[0] += total(where(real, _error(box, goal), 0.0))
        for step in range(len(rates)):
            a = _corners(box)
            iou, g = _iou(a, b), direction(a, b, penalty_grad, settings)
            size = rates[step] * (2.0 - iou)
            if mean is not None:
                size = size * geometry.focus(iou, mean)
            box = box[0] + size * g[0], box[1] + size * g[1], box[2] + size * g[2], box[3] + size * g[3]
            errors[step + 1] += total(where(real, _error(box, goal), 0.0))
        store_rows(boxes, 4 * row, box)
    return errors


@cache
def descent_for(kind: str, published: bool) -> Any:
    """The kernel `descend(boxes, target, rates, settings, mean)`, which moves N x 4 float64 `boxes` in place.

    They take one step for each rate. `mean` is None, or WIoU's running mean. It returns the boxes' total
    L1 error at the start and after each step.
    """
    chosen = PUBLISHED[kind] if published else _true_direction
    return kernel(_descend, kind, published, direction=chosen, **formula(geometry, kind))
