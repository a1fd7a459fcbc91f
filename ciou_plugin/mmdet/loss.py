"""The IoU losses, the matching cost and the IoU calculator, in MMDetection's calling conventions."""

from typing import Any

import torch
from mmdet.models.task_modules.assigners.match_cost import BaseMatchCost
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures.bbox import BaseBoxes, bbox_overlaps, get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops.backends import is_compiling
from ciou_plugin.ops.checks import check_choice
from ciou_plugin.ops.loss_module import BoxLoss
from ciou_plugin.ops.loss_table import KINDS, SETTINGS, in_brackets
from ciou_plugin.ops.losses import box_overlap, by_loss, similarity_settings

AVG_FACTOR_EPS = torch.finfo(torch.float32).eps  # MMDetection adds this to every avg_factor
TARGETS_TO_CHECK = 64  # an encoded delta looks like a box one time in four
LEAST_SHARE = 1e-6  # of their IoU, which boxes keep in an assigner whatever their penalty
ROUNDING = 1e-4  # decoding can leave an empty box inverted by this much


def _given(owner: object, kind: str, **settings: Any) -> dict[str, Any]:
    """The settings that are not None. Any other name has most likely been merged in from a base config."""
    for name in settings:
        if kind in KINDS and name not in SETTINGS:
            raise UserError(
                f"{type(owner).__name__} has no setting {name!r}: remove it, or write _delete_=True in its dict if "
                "it comes from a base config."
            )
    return {name: value for name, value in settings.items() if value is not None or name not in SETTINGS}


def _is_at_hand(value: Tensor) -> bool:
    """Whether a tensor can become a plain number: with no wait for a device, and no loss of a gradient or a shape."""
    return value.is_cpu and value.ndim == 0 and not value.requires_grad and not is_compiling()


@MODELS.register_module()
class CompleteIoULoss(BoxLoss):
    """A box loss on decoded `x1, y1, x2, y2` boxes, for a head's `loss_bbox` or a DETR head's `loss_iou`.

    Args:
        kind: Any kind of loss, such as "ciou", "giou", "eiou", "siou", "wiou" or a registered one.
        aspect_gate: For "ciou", the IoU from which the aspect term counts; 0.5 unless given.
        reduction: "mean", "sum" or "none".
        loss_weight: Multiplies the result.
        settings: The kind's other settings, such as `power`, or `version` for "wiou".
    """

    def __init__(
        self,
        kind: str = "ciou",
        aspect_gate: float | None = None,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        **settings: Any,
    ) -> None:
        super().__init__(kind, reduction, **_given(self, kind, aspect_gate=aspect_gate, **settings))
        self.loss_weight = loss_weight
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
        loss = self.scaled(pred, target, weight, reduction, scale)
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
        return f"{super().extra_repr()}, loss_weight={self.loss_weight}"


@TASK_UTILS.register_module()
class CompleteIoUCost(BaseMatchCost):
    """The cost that goes with `CompleteIoULoss` in a `HungarianAssigner`, in place of `IoUCost`.

    It takes the loss's `kind` and settings. "wiou" matches by its version 1.
    """

    def __init__(
        self, kind: str = "ciou", aspect_gate: float | None = None, weight: float = 1.0, **settings: Any
    ) -> None:
        super().__init__(weight=weight)
        self.kind, self.keywords = kind, _given(self, kind, aspect_gate=aspect_gate, **settings)
        similarity_settings(kind, self.keywords)

    def __call__(self, pred_instances: InstanceData, gt_instances: InstanceData, *meta: Any, **unused: Any) -> Tensor:
        """Minus the similarity of each prediction to each object, times `weight`."""
        pred, truth = get_box_tensor(pred_instances.bboxes).detach(), get_box_tensor(gt_instances.bboxes)
        return box_overlap(pred, truth, self.kind, **self.keywords) * -self.weight


@TASK_UTILS.register_module()
class CompleteIoUOverlaps2D:
    """An assigner's `iou_calculator`, in place of `BboxOverlaps2D`: CIoU in label assignment, as in YOLOv8.

    Assigners take logarithms and powers of an IoU, and mark ignored boxes with -1, so a similarity below 0 becomes 0.
    Boxes that overlap stay just above 0: `MaxIoUAssigner` gives an object whose best similarity is 0 every anchor.

    Args:
        kind: Any kind of loss.
        settings: Those of that loss. YOLOv8's CIoU is `aspect_gate=0`.
    """

    def __init__(self, kind: str = "ciou", **settings: Any) -> None:
        self.kind, self.keywords = kind, _given(self, kind, **settings)
        similarity_settings(kind, self.keywords)

    def __call__(
        self, bboxes1: Tensor | BaseBoxes, bboxes2: Tensor | BaseBoxes, mode: str = "iou", is_aligned: bool = False
    ) -> Tensor:
        """Only the mode "iou" is replaced. Assigners ask for "iof" to find the boxes inside a region to ignore."""
        check_choice("mode", mode, ("iou", "iof", "giou"))
        first, second = _edges(bboxes1), _edges(bboxes2)
        if mode != "iou":
            return bbox_overlaps(first, second, mode, is_aligned)
        least = _similarity(first, second, is_aligned, "iou", {}) * LEAST_SHARE
        similarity = _similarity(first, second, is_aligned, self.kind, self.keywords).maximum(least)
        # Assigners write the result into tensors of the boxes' own type.
        dtype = torch.promote_types(first.dtype, second.dtype)
        return similarity.to(dtype) if dtype.is_floating_point else similarity

    def __repr__(self) -> str:
        return in_brackets(type(self).__name__, {"kind": self.kind, **self.keywords})


def _similarity(first: Tensor, second: Tensor, is_aligned: bool, kind: str, keywords: dict[str, Any]) -> Tensor:
    if first.ndim == 2 and not is_aligned:
        return box_overlap(first, second, kind, **keywords)
    return by_loss(first, second, kind, similarity_settings(kind, keywords), is_aligned)


def _edges(boxes: Tensor | BaseBoxes) -> Tensor:
    """Without the scores that may stand in a fifth column. No boxes may come as a tensor of any empty shape."""
    tensor = get_box_tensor(boxes)
    return tensor[..., :4] if tensor.shape[-1] else tensor.new_zeros((0, 4))
