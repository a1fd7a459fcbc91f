"""The IoU losses, in MMDetection's calling convention."""

from __future__ import annotations

from functools import partial

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ciou_plugin.errors import UserError
from ciou_plugin.ops import ciou_loss, diou_loss, giou_loss, iou_loss

LOSSES = {"ciou": ciou_loss, "diou": diou_loss, "giou": giou_loss, "iou": iou_loss}
AVG_FACTOR_EPS = torch.finfo(torch.float32).eps  # MMDetection adds this to every avg_factor
TARGETS_TO_CHECK = 64  # an encoded delta looks like a box one time in four
ROUNDING = 1e-3  # decoding can leave an empty box inverted by this much


@MODELS.register_module()
class CompleteIoULoss(nn.Module):
    """A box loss on decoded `x1, y1, x2, y2` boxes, for a head's `loss_bbox` or a DETR head's `loss_iou`.

    Args:
        kind: "ciou", "diou", "giou" or "iou".
        aspect_gate: for "ciou", the IoU from which the aspect term counts; 0.5 unless given.
        reduction: "mean", "sum" or "none".
        loss_weight: multiplies the result.
    """

    def __init__(
        self, kind: str = "ciou", aspect_gate: float | None = None, reduction: str = "mean", loss_weight: float = 1.0
    ) -> None:
        super().__init__()
        if kind not in LOSSES:
            raise UserError(f"CompleteIoULoss has no kind {kind!r}: choose from {', '.join(LOSSES)}.")
        if aspect_gate is not None and kind != "ciou":
            raise UserError(f"The {kind} loss has no aspect term: remove aspect_gate, or set kind='ciou'.")
        self.kind, self.aspect_gate, self.reduction, self.loss_weight = kind, aspect_gate, reduction, loss_weight
        self._loss = LOSSES[kind] if aspect_gate is None else partial(ciou_loss, aspect_gate=aspect_gate)
        self._unchecked = TARGETS_TO_CHECK  # not a buffer, which would enter checkpoints

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Tensor | float | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """`weight` is (N,) or (N, 4). With `avg_factor`, "mean" divides the sum by it instead of by N."""
        if weight is not None and weight.dim() == pred.dim():
            weight = weight.mean(-1)
        reduction, scale = reduction_override or self.reduction, self.loss_weight
        if avg_factor is not None and reduction != "none":
            if reduction != "mean":
                raise UserError(f"This head passes avg_factor, which needs reduction='mean', not {reduction!r}.")
            reduction, scale = "sum", scale / (avg_factor + AVG_FACTOR_EPS)  # type: ignore[assignment]
        loss = self._loss(pred, target, weight, reduction)
        if self._unchecked > 0:
            self._check_targets(target if weight is None else target[weight > 0])
        return loss if isinstance(scale, float) and scale == 1.0 else loss * scale

    def _check_targets(self, target: Tensor) -> None:
        """Real boxes are never inverted. Empty ones prove nothing: a proposal that is its own target encodes as 0."""
        sides = (target[..., 2:] - target[..., :2]).amin(-1)
        if (sides < -ROUNDING).any():
            raise UserError(
                "CompleteIoULoss was given targets that are not x1, y1, x2, y2 boxes: set reg_decoded_bbox=True on "
                "the head (in a DETR head, put the loss in loss_iou), or let `ciou adapt` write the config."
            )
        self._unchecked -= int((sides > ROUNDING).sum())

    def extra_repr(self) -> str:
        return f"kind={self.kind!r}, reduction={self.reduction!r}, loss_weight={self.loss_weight}"
