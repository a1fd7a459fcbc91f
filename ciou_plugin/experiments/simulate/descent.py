"""Moving boxes to a target, step by step, in a kernel built on the losses' own geometry and gradient.

Boxes here are centre x, centre y, width, height. A step is B ← B + rate · (2 − IoU) · g, with g the direction that
lowers the loss.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ciou_plugin.ops.backends.cpu.compiling import geometry, inlined, kernel
from ciou_plugin.ops.backends.cpu.lanes import WIDTH, load_boxes, load_column, spread, store_rows, total, where
from ciou_plugin.ops.geometry.terms import RIGHT_ANGLE, Box, Values
from ciou_plugin.ops.options import CIOU, GIOU, IOU


@inlined
def _corners(box: Box) -> Box:
    x, y, w, h = box
    return x - 0.5 * w, y - 0.5 * h, x + 0.5 * w, y + 0.5 * h


@inlined
def _true_direction(a: Box, b: Box, kind: int, gate: float) -> Box:
    x1, y1, x2, y2 = geometry.loss_gradient(a, b, kind, gate)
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
def _published_enclosure(a: Box, b: Box) -> Box:
    """For U / C. The intersection's sides are not floored at 0, so boxes that are apart get a spurious one."""
    (w, h), (target_w, target_h) = geometry.sides(a), geometry.sides(b)
    (shared_w, shared_h), (enclosing_w, enclosing_h) = geometry.shared_sides(a, b), geometry.enclosing_sides(a, b)
    per_area = 1.0 / (enclosing_w * enclosing_h)
    filled = (w * h + target_w * target_h - shared_w * shared_h) * per_area
    left, top, right, bottom = _outside(a, b)
    # The derivatives by an edge that moves outwards: one outside the target's edge, and one inside it.
    out_x, in_x = (h - filled * enclosing_h) * per_area, (h - shared_h) * per_area
    out_y, in_y = (w - filled * enclosing_w) * per_area, (w - shared_w) * per_area
    return (
        (right - left) * (out_x - in_x),
        (bottom - top) * (out_y - in_y),
        (right + left) * (out_x - in_x) + 2.0 * in_x,
        (bottom + top) * (out_y - in_y) + 2.0 * in_y,
    )


@inlined
def _published_distance(a: Box, b: Box) -> Box:
    """For D. The enclosing box's part has the opposite sign to the gradient's, and pulls the centre harder."""
    (x, y), (w, h) = geometry.centre_offset(a, b), geometry.enclosing_sides(a, b)
    pull = 2.0 / (w * w + h * h)
    push = pull * geometry.distance(a, b)
    left, top, right, bottom = _outside(a, b)
    wider, taller = 0.5 * (left + right), 0.5 * (top + bottom)
    return (
        -pull * x - push * (w + h) * (right - left),
        -pull * y - push * (w + h) * (bottom - top),
        push * (w * where(wider >= 1.0, -1.0, wider) + h * wider),
        push * (w * taller + h * where(taller >= 1.0, -1.0, taller)),
    )


@inlined
def _published_direction(a: Box, b: Box, iou: Values, kind: int, gate: float) -> Box:
    """The authors' hand-derived direction, which docs/losses.md sets against the gradient."""
    x, y, w, h = _true_direction(a, b, IOU, gate)
    w, h = 2.0 * w, 2.0 * h
    if kind != IOU:
        more = _published_enclosure(a, b) if kind == GIOU else _published_distance(a, b)
        x, y, w, h = x + more[0], y + more[1], w + more[2], h + more[3]
    if kind == CIOU:  # without the gradient's factor 1 / (w² + h²)
        turn = geometry.aspect(a, b, iou, gate)[1] * geometry.aspect_angle(a, b) * (2.0 / RIGHT_ANGLE)
        width, height = geometry.sides(a)
        w, h = w - turn * height, h + turn * width
    return x, y, w, h


@inlined
def _error(box: Box, goal: Box) -> Values:
    return abs(box[0] - goal[0]) + abs(box[1] - goal[1]) + abs(box[2] - goal[2]) + abs(box[3] - goal[3])


@kernel
def descend(boxes: Any, target: Any, rates: Any, kind: int, gate: float, published: bool) -> Any:
    """Move `boxes` (N x 4, float64) in place, one step for each rate. Returns their total L1 error at each step."""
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
            iou = geometry.overlap(geometry.collapse_inverted(a), geometry.collapse_inverted(b))[0]
            g = _published_direction(a, b, iou, kind, gate) if published else _true_direction(a, b, kind, gate)
            size = rates[step] * (2.0 - iou)
            box = box[0] + size * g[0], box[1] + size * g[1], box[2] + size * g[2], box[3] + size * g[3]
            errors[step + 1] += total(where(real, _error(box, goal), 0.0))
        store_rows(boxes, 4 * row, box)
    return errors
