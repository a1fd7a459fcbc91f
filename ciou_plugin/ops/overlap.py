"""The similarity of every box in one set to every box in another."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops import backends
from ciou_plugin.ops.backends.plain import overlap as plain
from ciou_plugin.ops.inputs import check_box_list, checked_settings, packed, working_dtype
from ciou_plugin.ops.loss_table import KINDS, Settings, has_running_mean
from ciou_plugin.ops.losses import evaluate


def box_overlap(boxes1: Tensor, boxes2: Tensor, kind: str = "ciou", **settings: Any) -> Tensor:
    """The (N, M) similarities of (N, 4) predictions and (M, 4) targets: 1 minus the loss, and as differentiable.

    Args:
        boxes1: As x1, y1, x2, y2.
        boxes2: The same.
        kind: Any kind of loss. "wiou" is its version 1.
        settings: Those of that loss, such as `aspect_gate` and `power`.
    """
    checked = similarity_settings(kind, settings)
    check_box_list("boxes1", boxes1)
    check_box_list("boxes2", boxes2, boxes1)
    if kind not in KINDS:
        return all_pairs(boxes1, boxes2, kind, checked)
    dtype = working_dtype(boxes1, boxes2)
    boxes1, boxes2 = packed(boxes1, dtype), packed(boxes2, dtype)
    differentiated = torch.is_grad_enabled() and (boxes1.requires_grad or boxes2.requires_grad)
    kernel = None if differentiated else backends.choose("overlap", boxes1, boxes2)
    if kernel is None or backends.has_tangent(boxes1, boxes2):
        kernel = plain.overlap
    return kernel(boxes1, boxes2, kind, checked)


def all_pairs(boxes1: Tensor, boxes2: Tensor, kind: str, settings: Settings) -> Tensor:
    """The same through the loss itself, which also serves batches of boxes and registered losses."""
    first, second = torch.broadcast_tensors(boxes1.unsqueeze(-2), boxes2.unsqueeze(-3))
    return 1 - evaluate(kind, settings, first, second, None, "none")[0]


def similarity_settings(kind: str, settings: dict[str, Any]) -> Settings:
    """As for the loss, but with no running mean."""
    checked = checked_settings(kind, **settings)
    if settings and has_running_mean(kind, checked):
        raise UserError("WIoU's version 3 gives the worst boxes a small loss, so it cannot rank them: set version=1.")
    return checked
