"""The derivative of a loss by the prediction's edges, for the kernels, which have no autograd.

It makes autograd's choices where the loss has a kink: edges that coincide share the gradient equally, so a
perfect prediction is at rest.
"""

from torch import where

from ciou_plugin.ops.geometry.losses import ByLengths, loss_axes, nan_if_infinite, raised_grad
from ciou_plugin.ops.geometry.terms import Box, Values, collapse_inverted, not_negative, overlap_of, ratio


def if_beyond(edge: Values, other: Values, beyond: Values, short: Values) -> Values:
    return where(edge > other, beyond, where(edge < other, short, 0.5 * (beyond + short)))


def to_edges(
    low: Values, high: Values, target_low: Values, target_high: Values, by: ByLengths, by_shared: Values
) -> tuple[Values, Values]:
    """Carry the derivatives by one axis's lengths back to the prediction's two edges on that axis.

    An edge beyond the target's moves the enclosing box, and one short of it moves the intersection.
    """
    edges, target_edges = collapse_inverted(low, high), collapse_inverted(target_low, target_high)
    by_low = 0.5 * by.offset - by.side - if_beyond(target_edges[0], edges[0], by.enclosing, by_shared)
    by_high = 0.5 * by.offset + by.side + if_beyond(edges[1], target_edges[1], by.enclosing, by_shared)
    by_midpoint, inverted = 0.5 * (by_low + by_high), high < low
    return where(inverted, by_midpoint, by_low), where(inverted, by_midpoint, by_high)


def loss_gradient(pred: Box, target: Box, penalty_grad: Values, settings: Values) -> Box:
    """By the prediction's x1, y1, x2, y2."""
    x, y = loss_axes(pred, target)
    iou, union = overlap_of(x, y)
    by_iou, by_union, by_x, by_y = penalty_grad(x, y, iou, union, settings)

    per_union = ratio(1.0, union)
    by_intersection = by_iou * per_union - raised_grad(per_union, iou, settings.power)
    by_union = by_union - iou * by_intersection + nan_if_infinite(union)
    by_intersection = by_intersection - by_union
    by_shared_x = where(x.shared < 0.0, 0.0, by_intersection * not_negative(y.shared))
    by_shared_y = where(y.shared < 0.0, 0.0, by_intersection * not_negative(x.shared))
    by_x = ByLengths(by_x.side + by_union * y.side, by_x.enclosing, by_x.offset)
    by_y = ByLengths(by_y.side + by_union * x.side, by_y.enclosing, by_y.offset)
    x1, x2 = to_edges(pred[0], pred[2], target[0], target[2], by_x, by_shared_x)
    y1, y2 = to_edges(pred[1], pred[3], target[1], target[3], by_y, by_shared_y)
    return x1, y1, x2, y2
