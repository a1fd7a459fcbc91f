"""A loss from its penalty: the value and, for the kernels, which have no autograd, the derivative by the edges.

The derivative makes autograd's choices where the loss has a kink: edges that coincide share the gradient
equally, so a perfect prediction is at rest.
"""

from torch import detach, where

from ciou_plugin.ops.geometry.penalties import ByLengths, raised, raised_grad
from ciou_plugin.ops.geometry.terms import Axis, Box, Values, along, collapse_inverted, not_negative, overlap_of, ratio


def loss_axes(pred: Box, target: Box) -> tuple[Axis, Axis]:
    return loss_axis(pred[0], pred[2], target[0], target[2]), loss_axis(pred[1], pred[3], target[1], target[3])


def loss_axis(low: Values, high: Values, target_low: Values, target_high: Values) -> Axis:
    low, high = collapse_inverted(low, high)
    target_low, target_high = collapse_inverted(target_low, target_high)
    return along(low, high, target_low, target_high)


def loss_of(x: Axis, y: Axis, penalty: Values, settings: Values) -> tuple[Values, Values]:
    """The loss, which for CIoU is S + D + α · V, and the IoU."""
    iou, union = overlap_of(x, y)
    extra = penalty(x, y, iou, union, settings) + nan_if_infinite(union)
    return not_negative(1.0 - raised(iou, settings.power) + extra), iou  # rounding can take GIoU's penalty below 0


def similarity(x: Axis, y: Axis, penalty: Values, settings: Values) -> Values:
    """1 − loss, without the rounding that this would bring to a small IoU."""
    iou, union = overlap_of(x, y)
    return raised(iou, settings.power) - (penalty(x, y, iou, union, settings) + nan_if_infinite(union))


def nan_if_infinite(union: Values) -> Values:
    """Otherwise 0. An infinite box would pass for a plain miss without it."""
    return detach(union) * 0.0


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
