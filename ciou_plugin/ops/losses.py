"""The four box losses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops import backends
from ciou_plugin.ops.backends.plain import loss as plain
from ciou_plugin.ops.checks import check_choice, check_fraction
from ciou_plugin.ops.inputs import check_tensor, packed, working_dtype
from ciou_plugin.ops.options import KINDS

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
    if not shape or shape[-1] != 4:
        raise UserError(f"pred has shape {tuple(shape)}, but must be (..., 4): x1, y1, x2, y2 for each box.")
    if target.shape != shape:
        raise UserError(f"target has shape {tuple(target.shape)} and pred {tuple(shape)}: give each box one target.")
    dtype = working_dtype(pred, target)
    pred, target = packed(pred, dtype), packed(target, dtype)
    if len(shape) != 2:
        pred, target = pred.view(-1, 4), target.view(-1, 4)
    if weight is not None:
        weight = _row_weights(weight, pred, shape)
    scale = float(scale) / (max(pred.shape[0], 1) if reduction == "mean" else 1)

    settings = KINDS[kind], gate, scale, reduction != "none"
    kernel = None if weight is not None and weight.requires_grad else backends.choose("loss", pred, target, weight)
    if kernel is None:
        result = plain.loss(pred, target, weight, *settings)
    elif torch.is_grad_enabled() and (pred.requires_grad or target.requires_grad):
        result = _apply_fused(pred, target, weight, (kernel, settings))
    else:
        result = kernel(pred, target, weight, *settings, False)[0]
    return result.view(shape[:-1]) if reduction == "none" and len(shape) != 2 else result


def _row_weights(weight: Tensor, rows: Tensor, shape: torch.Size) -> Tensor:
    """As (N,) or (N, 4), for the (N, 4) `rows` of boxes that came in `shape`."""
    check_tensor("weight", weight, rows)
    given, weight = weight.shape, packed(weight, rows.dtype)
    if given == shape:
        return weight if len(given) == 2 else weight.view(-1, 4)
    if given in (shape[:-1], (*shape[:-1], 1)):
        return weight if len(given) == 1 else weight.view(-1)
    raise UserError(
        f"weight has shape {tuple(given)}, but must be {tuple(shape[:-1])} or {tuple(shape)}: "
        "one weight for each box, or one for each coordinate."
    )


class _Fused(torch.autograd.Function):
    """A kernel finds the gradient along with the value, so the backward pass only scales it."""

    @staticmethod
    def forward(ctx: Any, pred: Tensor, target: Tensor, weight: Tensor | None, how: Any) -> Tensor:
        kernel, ctx.settings = how
        for_pred, for_target, _, _ = ctx.needs_input_grad
        value, by_pred = kernel(pred, target, weight, *ctx.settings, for_pred)
        ctx.grads = by_pred, kernel(target, pred, weight, *ctx.settings, True)[1] if for_target else None
        ctx.save_for_backward(pred, target, weight)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # scaled in place and given away, so they serve once
        if grads is None or torch.is_grad_enabled() or not backends.is_ordinary(upstream):
            return (*_by_autograd(ctx, upstream), None, None)
        if upstream.ndim or not upstream.is_cpu or upstream.item() != 1:  # looking is free on the CPU only
            upstream = upstream.unsqueeze(1) if upstream.ndim else upstream
            grads = [None if grad is None else grad.mul_(upstream) for grad in grads]
        return (*grads, None, None)


# `_Fused.apply` without its Python wrapper, which is there for the transforms that `backends.choose` has ruled out.
_apply_fused = super(torch.autograd.Function, _Fused).apply


def _by_autograd(ctx: Any, upstream: Tensor) -> list[Tensor | None]:
    """For a second backward pass, a batch of them, or a gradient that is to be differentiated in turn."""
    pred, target, weight = ctx.saved_tensors
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        boxes = pred.view_as(pred), target.view_as(target)  # distinct nodes, though one may be computed from the other
        value = plain.loss(*boxes, weight, *ctx.settings)
    wanted = [each for each in boxes if each.requires_grad]
    found = iter(torch.autograd.grad(value, wanted, upstream, create_graph=differentiable))
    return [next(found) if each.requires_grad else None for each in boxes]
