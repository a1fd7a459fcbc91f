"""All similarities of two sets of boxes, by broadcasting."""

from __future__ import annotations

from torch import Tensor

from ciou_plugin.ops.backends.plain.loss import PENALTIES, axes
from ciou_plugin.ops.geometry import losses
from ciou_plugin.ops.loss_table import Settings


def overlap(first: Tensor, second: Tensor, kind: str, settings: Settings) -> Tensor:
    x, y = axes(first.t().contiguous()[:, :, None], second.t().contiguous()[:, None])
    return losses.similarity(x, y, PENALTIES[kind], settings)
