"""What the NMS asks of a pair of boxes: its criterion X, and the decay of a score."""

from __future__ import annotations

from torch import exp, where
from torch import pow as power

from ciou_plugin.ops.geometry.losses import NMS_ASPECT_GATE
from ciou_plugin.ops.geometry.terms import (
    Box,
    Values,
    aspect,
    distance,
)
from ciou_plugin.ops.options import CIOU, DISTANCE_DECAY, IOU


def closeness(a: Box, b: Box, iou: Values, criterion: int, beta: Values) -> Values:
    """What the NMS holds against its thresholds: IoU, IoU − D^β, or IoU − D^β − α · V. Never above IoU."""
    X = iou
    if criterion != IOU:
        X = X - power(distance(a, b), beta)
    if criterion == CIOU:
        V, alpha = aspect(a, b, iou, NMS_ASPECT_GATE)
        X = X - alpha * V
    return X


def decay_factor(a: Box, b: Box, iou: Values, decay: int, sigma: Values, beta: Values) -> Values:
    """What a survivor multiplies a later box's score by. Exactly 1 where they do not overlap."""
    factor = exp(iou * iou * (-1.0 / sigma))
    if decay == DISTANCE_DECAY:
        factor = factor + power(distance(a, b), beta)
    return where((iou > 0.0) & (factor < 1.0), factor, 1.0)
