"""The loss as a graph of torch operations, which autograd differentiates. It never waits for a device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ciou_plugin.ops.geometry import losses
from ciou_plugin.ops.geometry.terms import Axis
from ciou_plugin.ops.loss_table import KINDS, Settings

PENALTIES = {kind: getattr(losses, f"{kind}_penalty") for kind in KINDS}


def axes(pred: Tensor, target: Tensor) -> tuple[Axis, Axis]:
    """Of boxes whose four edges lie along the first dimension. Each operation serves x and y at once."""
    lengths = [each.unbind() for each in losses.loss_axis(*pred.split(2), *target.split(2))]
    return Axis(*[each[0] for each in lengths]), Axis(*[each[1] for each in lengths])


def loss(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    kind: str,
    settings: Settings,
    mean: Tensor | float | None,
    scale: float,
    total: bool,
    grad: bool = False,
) -> tuple[Tensor, Tensor | None, Any, Any]:
    """Each row's loss times its weight and `scale`, or their `total`. Boxes are (N, 4), weights (N,) or (N, 4).

    Next comes the gradient, which only a kernel gives. If rows are weighed by a running `mean` of S, the last two
    results are the sum of S over the rows that have a weight and are finite, and their number.
    """
    pred, target, used = pred.t().contiguous(), target.t().contiguous(), None
    if weight is not None:
        weight = weight if weight.ndim == 1 else weight.mean(1)
        used, zero = weight != 0, pred.new_zeros(())  # other rows may hold NaN, which a product with 0 would keep
        pred, target = torch.where(used, pred, zero), torch.where(used, target, zero)
        weight = torch.where(used, weight, zero) if weight.requires_grad else weight
    rows, iou = losses.loss(*axes(pred, target), PENALTIES[kind], settings)
    sum_of_s = counted = None
    if mean is not None:
        sound = rows >= 0 if used is None else used & (rows >= 0)
        sum_of_s, counted = torch.where(sound, 1 - iou.detach(), 0).sum(), sound.sum()
        rows = rows * losses.focus(iou, mean)
    if weight is not None:
        rows = rows * weight
    return (rows.sum() if total else rows) * scale, None, sum_of_s, counted
