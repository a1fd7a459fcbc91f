"""The similarity of every box in one set to every box in another."""

from __future__ import annotations

import torch
from torch import Tensor

from ciou_plugin.ops import backends
from ciou_plugin.ops.checks import check_choice
from ciou_plugin.ops.geometry import losses
from ciou_plugin.ops.inputs import check_box_list, packed, working_dtype
from ciou_plugin.ops.options import KINDS


def box_overlap(boxes1: Tensor, boxes2: Tensor, kind: str = "ciou") -> Tensor:
    """The (N, M) similarities of (N, 4) and (M, 4) boxes: 1 minus the loss of that `kind`, and as differentiable.

    `kind` is "iou", "giou", "diou" or "ciou", whose aspect term counts from IoU 0.5.
    """
    check_choice("kind", kind, KINDS)
    check_box_list("boxes1", boxes1)
    check_box_list("boxes2", boxes2, boxes1)
    dtype = working_dtype(boxes1, boxes2)
    boxes1, boxes2 = packed(boxes1, dtype), packed(boxes2, dtype)
    differentiated = torch.is_grad_enabled() and (boxes1.requires_grad or boxes2.requires_grad)
    kernel = None if differentiated else backends.choose("overlap", boxes1, boxes2)
    if kernel is not None:
        return kernel(boxes1, boxes2, KINDS[kind])
    return losses.similarity(boxes1[:, None].unbind(2), boxes2[None].unbind(2), KINDS[kind])
