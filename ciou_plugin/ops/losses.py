"""The four box losses."""

from __future__ import annotations

from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops.inputs import check_tensor, working_dtype
from ciou_plugin.ops.options import KINDS, check_choice, check_fraction
from ciou_plugin.ops.plain import loss as plain

REDUCTIONS = ("none", "mean", "sum")


def iou_loss(pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none") -> Tensor:
    """1 − IoU. The arguments are those of `ciou_loss`."""
    return box_loss("iou", pred, target, weight, reduction)


def giou_loss(pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none") -> Tensor:
    """1 − IoU plus the empty share of the enclosing box (arXiv 1902.09630). The arguments are those of `ciou_loss`."""
    return box_loss("giou", pred, target, weight, reduction)


def diou_loss(pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none") -> Tensor:
    """1 − IoU plus the centre distance D (arXiv 1911.08287). The arguments are those of `ciou_loss`."""
    return box_loss("diou", pred, target, weight, reduction)


def ciou_loss(
    pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none", aspect_gate: float = 0.5
) -> Tensor:
    """The Complete-IoU loss S + D + α·V: overlap, centre distance and aspect ratio (arXiv 2005.03572).

    Value and gradient are finite for coordinates up to 1e9, also on perfect, empty and inverted boxes.

    Args:
        pred: Boxes of shape (..., 4), as x1, y1, x2, y2 at any scale.
        target: Boxes of the same shape.
        weight: Of shape (...), (..., 1) or (..., 4), whose last axis is averaged. A row of weight 0 adds exactly 0 to
            value and gradient, whatever it holds.
        reduction: "none" for a result of shape (...), "sum", or "mean" over all rows. No rows give 0.
        aspect_gate: The IoU from which the aspect term counts. 0.5 is the journal paper and MMDetection; 0 is the
            earlier paper (arXiv 1911.08287), torchvision and Detectron2.

    Returns:
        The loss in float64 if either set of boxes is, and otherwise in float32.
    """
    return box_loss("ciou", pred, target, weight, reduction, aspect_gate)


def box_loss(
    kind: str,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "none",
    aspect_gate: float = 0.5,
    scale: float = 1.0,
) -> Tensor:
    """The loss of any `kind`, times `scale`, which costs nothing here and a node of the graph outside."""
    check_choice("kind", kind, KINDS)
    check_choice("reduction", reduction, REDUCTIONS)
    gate = check_fraction("aspect_gate", aspect_gate)
    check_tensor("pred", pred)
    check_tensor("target", target, pred)
    shape = pred.shape
    if shape[-1:] != (4,):
        raise UserError(f"pred has shape {tuple(shape)}, but must be (..., 4): x1, y1, x2, y2 for each box.")
    if target.shape != shape:
        raise UserError(f"target has shape {tuple(target.shape)} and pred {tuple(shape)}: give each box one target.")
    dtype = working_dtype(pred, target)
    if weight is not None:
        check_tensor("weight", weight, pred)
        if weight.shape == shape:
            weight = weight.reshape(-1, 4).to(dtype)
        elif weight.shape in (shape[:-1], (*shape[:-1], 1)):
            weight = weight.reshape(-1).to(dtype)
        else:
            raise UserError(
                f"weight has shape {tuple(weight.shape)}, but must be {tuple(shape[:-1])} or {tuple(shape)}: "
                "one weight for each box, or one for each coordinate."
            )
    pred, target = pred.reshape(-1, 4).to(dtype), target.reshape(-1, 4).to(dtype)
    if reduction == "mean":
        scale = scale / max(len(pred), 1)
    result = plain.loss(pred, target, weight, KINDS[kind], gate, scale, reduction != "none")
    return result.reshape(shape[:-1]) if reduction == "none" else result
