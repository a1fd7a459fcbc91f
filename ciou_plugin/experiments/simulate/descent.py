"""Moving boxes to a target, step by step, in a kernel built on the losses' own geometry and gradient.

Boxes here are centre x, centre y, width, height. A step is B ← B + rate · (2 − IoU) · g, with g the direction
that lowers the loss.
"""

from functools import cache
from typing import Any

import numpy as np

from ciou_plugin.ops.backends.binding import formula
from ciou_plugin.ops.backends.cpu.compiling import geometry, inlined, kernel, spread_box
from ciou_plugin.ops.backends.cpu.lanes import WIDTH, load_boxes, numbered, spread, store_rows, total, where
from ciou_plugin.ops.geometry.terms import Axis, Box, Values
from ciou_plugin.ops.loss_table import Settings

# Each kernel gets its own values of these.
penalty_grad: Any = None
along: Any = None
published = with_aspect = False


@inlined
def _corners(box: Box) -> Box:
    x, y, w, h = box
    return x - 0.5 * w, y - 0.5 * h, x + 0.5 * w, y + 0.5 * h


# The authors derived their directions by hand, and docs/losses.md sets them against the gradient. These are what each
# penalty adds for the centre and the side along one axis. `low` and `high` are 1 for an edge outside the target's.


@inlined
def _iou_along(axis: Axis, other: Axis, low: Values, high: Values) -> Values:
    return 0.0, 0.0


@inlined
def _giou_along(axis: Axis, other: Axis, low: Values, high: Values) -> Values:
    """The intersection's sides are not floored at 0, so boxes that are apart get a spurious one."""
    per_area = 1.0 / (axis.enclosing * other.enclosing)
    union = axis.side * other.side + axis.target_side * other.target_side - axis.shared * other.shared
    # The derivatives by an edge that moves outwards: one outside the target's edge, and one inside it.
    outside = (other.side - union * per_area * other.enclosing) * per_area
    inside = (other.side - other.shared) * per_area
    return (high - low) * (outside - inside), (high + low) * (outside - inside) + 2.0 * inside


@inlined
def _diou_along(axis: Axis, other: Axis, low: Values, high: Values) -> Values:
    """The enclosing box's part has the opposite sign to the gradient's, and pulls the centre harder."""
    w, h = axis.enclosing, other.enclosing
    pull = 2.0 / (w * w + h * h)
    push, wider = pull * geometry.distance_of(axis, other), 0.5 * (low + high)
    centre = -(pull * axis.offset + push * (w + h) * (high - low))
    return centre, push * (w * where(wider >= 1.0, -1.0, wider) + h * wider)


PUBLISHED = {"iou": _iou_along, "giou": _giou_along, "diou": _diou_along, "ciou": _diou_along}


@inlined
def _as_published(g: Box, a: Box, b: Box, iou: Values, settings: Any, along: Any, with_aspect: bool) -> Box:
    """From the IoU's true direction `g`, of which the authors double the part for the size."""
    (x, y), one = geometry.axes(a, b), spread(1.0)
    dx, dw = along(x, y, where(a[0] < b[0], one, 0.0), where(a[2] > b[2], one, 0.0))
    dy, dh = along(y, x, where(a[1] < b[1], one, 0.0), where(a[3] > b[3], one, 0.0))
    w, h = 2.0 * g[2] + dw, 2.0 * g[3] + dh
    if with_aspect:  # their term for V lacks the gradient's factor 1 / (w² + h²)
        turn = geometry.aspect_slope(x, y, geometry.aspect_of(x, y, iou, settings.aspect_gate)[1])
        w, h = w - turn * y.side, h + turn * x.side
    return g[0] + dx, g[1] + dy, w, h


@inlined
def _error(box: Box, goal: Box) -> Values:
    return abs(box[0] - goal[0]) + abs(box[1] - goal[1]) + abs(box[2] - goal[2]) + abs(box[3] - goal[3])


def _descend(boxes: Any, target: Any, rates: Any, settings: Settings, mean: float | None) -> Any:
    errors, goal = np.zeros(len(rates) + 1), spread_box(target, 0, 1)
    b = _corners(goal)
    for row in range(0, len(boxes), WIDTH):
        box = load_boxes(boxes, 4 * row)
        real = numbered(box[0]) < len(boxes) - row  # false past the last row
        errors[0] += total(where(real, _error(box, goal), 0.0))
        for step in range(len(rates)):
            a = _corners(box)
            x, y = geometry.loss_axes(a, b)
            iou = geometry.overlap_of(x, y)[0]
            x1, y1, x2, y2 = geometry.loss_gradient(a, b, penalty_grad, settings)
            g = -(x1 + x2), -(y1 + y2), 0.5 * (x1 - x2), 0.5 * (y1 - y2)
            if published:
                g = _as_published(g, a, b, iou, settings, along, with_aspect)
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
    if not published:
        return kernel(_descend, kind, **formula(geometry, kind))
    names = {"published": True, "along": PUBLISHED[kind], "with_aspect": kind == "ciou"}
    return kernel(_descend, kind, "published", **names, **formula(geometry, "iou"))
