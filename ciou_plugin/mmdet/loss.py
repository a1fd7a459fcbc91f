"""The IoU losses and the matching cost, in MMDetection's calling conventions."""

from __future__ import annotations

from typing import Any

import torch
from mmdet.models.task_modules.assigners.match_cost import BaseMatchCost
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ciou_plugin.errors import UserError
from ciou_plugin.ops.backends import is_compiling
from ciou_plugin.ops.checks import check_choice, check_fraction
from ciou_plugin.ops.losses import REDUCTIONS, box_loss
from ciou_plugin.ops.options import KINDS

AVG_FACTOR_EPS = torch.finfo(torch.float32).eps  # MMDetection adds this to every avg_factor
TARGETS_TO_CHECK = 64  # an encoded delta looks like a box one time in four
ROUNDING = 1e-4  # decoding can leave an empty box inverted by this much


def _gate(kind: str, aspect_gate: float | None) -> float:
    check_choice("kind", kind, KINDS)
    if aspect_gate is not None and kind != "ciou":
        raise UserError(f"kind={kind!r} has no aspect term: remove aspect_gate, or set kind='ciou'.")
    return 0.5 if aspect_gate is None else check_fraction("aspect_gate", aspect_gate)


def _is_at_hand(value: Tensor) -> bool:
    """Whether a tensor can become a plain number: with no wait for a device, and no loss of a gradient or a shape."""
    return value.is_cpu and value.ndim == 0 and not value.requires_grad and not is_compiling()


@MODELS.register_module()
class CompleteIoULoss(nn.Module):
    """A box loss on decoded `x1, y1, x2, y2` boxes, for a head's `loss_bbox` or a DETR head's `loss_iou`.

    Args:
        kind: "ciou", "diou", "giou" or "iou".
        aspect_gate: For "ciou", the IoU from which the aspect term counts; 0.5 unless given.
        reduction: "mean", "sum" or "none".
        loss_weight: Multiplies the result.
    """

    def __init__(
        self,
        kind: str = "ciou",
        aspect_gate: float | None = None,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        **inherited: Any,
    ) -> None:
        super().__init__()
        if inherited:
            raise UserError(
                f"CompleteIoULoss has no setting {next(iter(inherited))!r}: remove it, or write _delete_=True in the "
                "loss's dict if it comes from a base config."
            )
        check_choice("reduction", reduction, REDUCTIONS)
        self.kind, self.aspect_gate = kind, _gate(kind, aspect_gate)
        self.reduction, self.loss_weight = reduction, loss_weight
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
        reduction, scale, divisor = reduction_override or self.reduction, self.loss_weight, None
        if avg_factor is not None and reduction != "none":
            if reduction != "mean":
                raise UserError(f"This head passes avg_factor, which needs reduction='mean', not {reduction!r}.")
            reduction = "sum"
            if isinstance(avg_factor, Tensor) and not _is_at_hand(avg_factor):
                divisor = avg_factor + AVG_FACTOR_EPS
            else:
                scale = scale / (float(avg_factor) + AVG_FACTOR_EPS)
        loss = box_loss(self.kind, pred, target, weight, reduction, self.aspect_gate, scale)
        if self._unchecked > 0:
            self._check_targets(target, weight)
        return loss if divisor is None else loss / divisor

    def _check_targets(self, target: Tensor, weight: Tensor | None) -> None:
        """Real boxes are never inverted. Empty ones prove nothing: a proposal that is its own target encodes as 0."""
        if weight is not None:
            target = target[(weight.sum(-1) if weight.dim() == target.dim() else weight) > 0]
        sides = (target[..., 2:] - target[..., :2]).amin(-1)
        if (sides < -ROUNDING).any():
            raise UserError(
                "CompleteIoULoss was given targets that are not x1, y1, x2, y2 boxes: set reg_decoded_bbox=True on "
                "the head (in a DETR head, put the loss in loss_iou), or let `ciou adapt` write the config."
            )
        self._unchecked -= int((sides > ROUNDING).sum())

    def extra_repr(self) -> str:
        return f"kind={self.kind!r}, reduction={self.reduction!r}, loss_weight={self.loss_weight}"


@TASK_UTILS.register_module()
class CompleteIoUCost(BaseMatchCost):
    """The cost that goes with `CompleteIoULoss` in a `HungarianAssigner`, in place of `IoUCost`."""

    def __init__(self, kind: str = "ciou", aspect_gate: float | None = None, weight: float = 1.0) -> None:
        super().__init__(weight=weight)
        self.kind, self.aspect_gate = kind, _gate(kind, aspect_gate)

    def __call__(
        self, pred_instances: InstanceData, gt_instances: InstanceData, img_meta: dict | None = None, **unused: Any
    ) -> Tensor:
        """Minus the similarity of each prediction to each object, times `weight`."""
        pred, truth = torch.broadcast_tensors(pred_instances.bboxes.detach()[:, None], gt_instances.bboxes[None])
        return box_loss(self.kind, pred, truth, aspect_gate=self.aspect_gate, scale=self.weight) - self.weight
