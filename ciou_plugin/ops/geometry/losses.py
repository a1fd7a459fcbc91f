"""The losses, from the terms S, D and V."""

from __future__ import annotations

from torch import detach

from ciou_plugin.ops.geometry.terms import (
    Box,
    Values,
    aspect,
    collapse_inverted,
    distance,
    enclosing_sides,
    not_negative,
    overlap,
    ratio,
)
from ciou_plugin.ops.options import CIOU, DIOU, GIOU

NMS_ASPECT_GATE = 0.5


def penalty(a: Box, b: Box, iou: Values, union: Values, kind: int, gate: Values) -> Values:
    """What each kind adds to S."""
    extra = detach(union - union)  # 0, but NaN for an infinite box, which would otherwise pass for a plain miss
    if kind == GIOU:
        w, h = enclosing_sides(a, b)
        extra = extra + ratio(w * h - union, w * h)
    if kind >= DIOU:
        extra = extra + distance(a, b)
    if kind == CIOU:
        V, alpha = aspect(a, b, iou, gate)
        extra = extra + alpha * V
    return extra


def loss(pred: Box, target: Box, kind: int, gate: Values) -> Values:
    """For CIoU, S + D + α · V."""
    a, b = collapse_inverted(pred), collapse_inverted(target)
    iou, union = overlap(a, b)
    S = 1.0 - iou
    return not_negative(S + penalty(a, b, iou, union, kind, gate))  # rounding can take GIoU's penalty below 0


def similarity(first: Box, second: Box, kind: int) -> Values:
    """1 − loss, without the rounding that this would bring to a small IoU."""
    a, b = collapse_inverted(first), collapse_inverted(second)
    iou, union = overlap(a, b)
    return iou - penalty(a, b, iou, union, kind, NMS_ASPECT_GATE)
