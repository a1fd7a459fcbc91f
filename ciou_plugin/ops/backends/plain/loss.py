"""The loss as a graph of torch operations, which autograd differentiates."""

from __future__ import annotations

import torch
from torch import Tensor

from ciou_plugin.ops.geometry import losses


def loss(
    pred: Tensor, target: Tensor, weight: Tensor | None, kind: int, gate: float, scale: float, total: bool
) -> Tensor:
    """Each row's loss times its weight and `scale`, or their `total`. Boxes are (N, 4), weights (N,) or (N, 4)."""
    if weight is None:
        rows = losses.loss(pred.unbind(1), target.unbind(1), kind, gate)
    else:
        weight = weight if weight.ndim == 1 else weight.mean(1)
        unused = weight == 0  # these rows may hold NaN, which a product with 0 would keep
        pred, target = torch.where(unused[:, None], 0.0, pred), torch.where(unused[:, None], 0.0, target)
        rows = losses.loss(pred.unbind(1), target.unbind(1), kind, gate) * torch.where(unused, 0.0, weight)
    return (rows.sum() if total else rows) * scale
