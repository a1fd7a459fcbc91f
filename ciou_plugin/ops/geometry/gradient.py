"""The derivative of `geometry.loss`, for the kernels, which have no autograd. The same rules of style apply.

It makes autograd's choices where the loss has a kink: edges that coincide share the gradient equally, so a perfect
prediction is at rest.
"""

from __future__ import annotations

from torch import where

from ciou_plugin.ops.geometry.terms import (
    RIGHT_ANGLE,
    Box,
    Values,
    aspect,
    aspect_angle,
    centre_offset,
    collapse_inverted,
    distance,
    enclosing_sides,
    not_negative,
    overlap,
    ratio,
    shared_sides,
    sides,
)
from ciou_plugin.ops.options import CIOU, DIOU, GIOU


def if_beyond(edge: Values, other: Values, beyond: Values, short: Values) -> Values:
    return where(edge > other, beyond, where(edge < other, short, 0.5 * (beyond + short)))


def to_edges(
    low: Values,
    high: Values,
    target_low: Values,
    target_high: Values,
    inverted: Values,
    by_side: Values,
    by_shared: Values,
    by_enclosing: Values,
    by_centre: Values,
) -> tuple[Values, Values]:
    """Carry the derivatives by one axis's lengths back to the prediction's two edges on that axis.

    An edge beyond the target's moves the enclosing box, and one short of it moves the intersection.
    """
    by_low = 0.5 * by_centre - by_side - if_beyond(target_low, low, by_enclosing, by_shared)
    by_high = 0.5 * by_centre + by_side + if_beyond(high, target_high, by_enclosing, by_shared)
    by_midpoint = 0.5 * (by_low + by_high)
    return where(inverted, by_midpoint, by_low), where(inverted, by_midpoint, by_high)


def loss_gradient(pred: Box, target: Box, kind: int, gate: Values) -> Box:
    """By the prediction's x1, y1, x2, y2. The loss is symmetric, so swapping the boxes gives the target's.

    `by_x` is the derivative by x. Compilers share the terms that `loss` has too.
    """
    a, b = collapse_inverted(pred), collapse_inverted(target)
    w, h = sides(a)
    shared_w, shared_h = shared_sides(a, b)
    enclosing_w, enclosing_h = enclosing_sides(a, b)
    iou, union = overlap(a, b)

    per_union = ratio(1.0, union)
    by_union = iou * per_union
    zero = union - union  # NaN for an infinite box, as in the loss
    by_enclosing_w, by_enclosing_h, by_x, by_y, by_w, by_h = zero, zero, zero, zero, zero, zero
    if kind == GIOU:
        per_area = ratio(1.0, enclosing_w * enclosing_h)
        by_union = by_union - per_area
        by_area = union * per_area * per_area
        by_enclosing_w, by_enclosing_h = by_area * enclosing_h, by_area * enclosing_w
    if kind >= DIOU:
        x, y = centre_offset(a, b)
        slope = 2.0 * ratio(1.0, enclosing_w * enclosing_w + enclosing_h * enclosing_h)
        by_x, by_y = x * slope, y * slope
        shrink = -slope * distance(a, b)
        by_enclosing_w, by_enclosing_h = shrink * enclosing_w, shrink * enclosing_h
    if kind == CIOU:
        turn = ratio(aspect(a, b, iou, gate)[1] * aspect_angle(a, b) * (2.0 / RIGHT_ANGLE), w * w + h * h)
        by_w, by_h = turn * h, -turn * w

    by_intersection = -per_union - by_union
    by_shared_w = where(shared_w < 0.0, 0.0, by_intersection * not_negative(shared_h))
    by_shared_h = where(shared_h < 0.0, 0.0, by_intersection * not_negative(shared_w))
    by_w, by_h = by_w + by_union * h + zero, by_h + by_union * w + zero
    x1, x2 = to_edges(a[0], a[2], b[0], b[2], pred[2] < pred[0], by_w, by_shared_w, by_enclosing_w, by_x)
    y1, y2 = to_edges(a[1], a[3], b[1], b[3], pred[3] < pred[1], by_h, by_shared_h, by_enclosing_h, by_y)
    return x1, y1, x2, y2
