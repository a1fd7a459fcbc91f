"""The box losses as functions, and the similarities of boxes that they define."""

from typing import Any

import torch
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops import backends
from ciou_plugin.ops.backends import plain
from ciou_plugin.ops.checks import check_choice, check_fraction
from ciou_plugin.ops.inputs import check_box_list, check_tensor, packed, remembered, working_dtype
from ciou_plugin.ops.loss_table import KINDS, Settings, check_settings, has_running_mean
from ciou_plugin.ops.user_loss import bind, weighted_rows

REDUCTIONS = ("none", "mean", "sum")
_remembered_settings = remembered(check_settings)


def iou_loss(
    pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none", *, power: float = 1.0
) -> Tensor:
    """1 − IoU. The arguments are those of `ciou_loss`."""
    return box_loss("iou", pred, target, weight, reduction, power=power)


def giou_loss(
    pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none", *, power: float = 1.0
) -> Tensor:
    """1 − IoU plus the empty share of the enclosing box (arXiv 1902.09630). The arguments are those of `ciou_loss`."""
    return box_loss("giou", pred, target, weight, reduction, power=power)


def diou_loss(
    pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none", *, power: float = 1.0
) -> Tensor:
    """1 − IoU plus the centre distance D (arXiv 1911.08287). The arguments are those of `ciou_loss`."""
    return box_loss("diou", pred, target, weight, reduction, power=power)


def ciou_loss(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "none",
    aspect_gate: float = 0.5,
    *,
    power: float = 1.0,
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
        power: IoU and each penalty are raised to this, from 0.5 to 10. α-IoU (arXiv 2110.13675) takes 3.

    Returns:
        The loss in float64 if either set of boxes is, and otherwise in float32.
    """
    return box_loss("ciou", pred, target, weight, reduction, aspect_gate=aspect_gate, power=power)


def eiou_loss(
    pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none", *, power: float = 1.0
) -> Tensor:
    """Efficient IoU: DIoU plus each side's error (arXiv 2101.08158). The arguments are those of `ciou_loss`."""
    return box_loss("eiou", pred, target, weight, reduction, power=power)


def siou_loss(
    pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none", *, power: float = 1.0
) -> Tensor:
    """1 − IoU plus a distance and a shape cost (arXiv 2205.12740). The arguments are those of `ciou_loss`."""
    return box_loss("siou", pred, target, weight, reduction, power=power)


def wiou_loss(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "none",
    *,
    version: int = 3,
    running_mean: Tensor | float | None = None,
) -> Tensor:
    """Wise-IoU (arXiv 2301.10051). The first arguments are those of `ciou_loss`.

    Version 1 is S · exp(D). Version 3 weighs each box by its S over `running_mean`, for which the mean S of these
    boxes stands in if it is None. To train as the paper does, use `BoxLoss("wiou")`, which keeps the running mean.
    """
    if running_mean is None:
        return box_loss("wiou", pred, target, weight, reduction, version=version)
    settings = checked_settings("wiou", {"version": version})
    if not has_running_mean("wiou", settings):
        raise UserError("WIoU's version 1 has no running mean: remove running_mean, or set version=3.")
    if isinstance(running_mean, Tensor) and running_mean.numel() == 1:
        mean: Tensor | float = running_mean.detach().clone().view(())  # the caller may update it before the backward
    else:
        mean = check_fraction("running_mean", running_mean)
    return evaluate("wiou", settings, pred, target, weight, reduction, mean=mean)[0]


def box_loss(
    kind: str, pred: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "none", **settings: Any
) -> Tensor:
    """The loss of any `kind`, with that kind's `settings`. The other arguments are those of `ciou_loss`."""
    checked, mean = checked_settings(kind, settings), None
    if kind == "wiou" and "momentum" in settings:
        raise UserError("A function keeps no running mean: remove momentum, or use BoxLoss.")
    if has_running_mean(kind, checked):
        with torch.no_grad():
            _, sum_of_s, counted = evaluate("iou", checked, pred, target, weight, "sum", mean=1.0)
        mean = sum_of_s / (counted + (counted == 0))
    return evaluate(kind, checked, pred, target, weight, reduction, mean=mean)[0]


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
        return by_loss(boxes1, boxes2, kind, checked)
    dtype = working_dtype(boxes1, boxes2)
    boxes1, boxes2 = packed(boxes1, dtype), packed(boxes2, dtype)
    differentiated = torch.is_grad_enabled() and (boxes1.requires_grad or boxes2.requires_grad)
    kernel = plain.overlap if differentiated else backends.choose("overlap", boxes1, boxes2)
    return kernel(boxes1, boxes2, kind, checked)


def by_loss(first: Tensor, second: Tensor, kind: str, settings: Settings, aligned: bool = False) -> Tensor:
    """The same through the loss itself, which also serves batches, `aligned` rows and registered losses."""
    if not aligned:
        first, second = torch.broadcast_tensors(first.unsqueeze(-2), second.unsqueeze(-3))
    return 1 - evaluate(kind, settings, first, second, None, "none")[0]


def similarity_settings(kind: str, settings: dict[str, Any]) -> Settings:
    """As for the loss, but with no running mean."""
    checked = checked_settings(kind, settings)
    if settings and has_running_mean(kind, checked):
        raise UserError("WIoU's version 3 gives the worst boxes a small loss, so it cannot rank them: set version=1.")
    return checked


def checked_settings(kind: str, given: dict[str, Any]) -> Settings:
    """For a registered loss, this is its function with the settings bound."""
    if isinstance(kind, str) and kind not in KINDS:
        return bind(kind, given)
    return _remembered_settings(dict(kind=kind, **given))


def evaluate(
    kind: str,
    settings: Settings,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    scale: float = 1.0,
    mean: Tensor | float | None = None,
) -> tuple[Tensor, Any, Any]:
    """The loss times `scale`, which costs nothing here and a node of the graph outside.

    With a running `mean` of S, also these boxes' sum of S and their number, each a float or a tensor.
    """
    check_choice("reduction", reduction, REDUCTIONS)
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

    if kind not in KINDS:
        rows = weighted_rows(settings, pred, target, weight) * scale
        return rows.view(shape[:-1]) if reduction == "none" else rows.sum(), None, None

    options = kind, settings, mean, scale, reduction != "none"
    training = torch.is_grad_enabled()
    # A kernel gives the gradient by the prediction only.
    others = training and (target.requires_grad or (weight is not None and weight.requires_grad))
    kernel = plain.loss if others else backends.choose("loss", pred, target, weight)
    value, gradient, sum_of_s, counted = kernel(pred, target, weight, options, training and pred.requires_grad)
    if gradient is not None:
        value = _Fused.apply(pred, (value, gradient, kernel, target, weight, options))
    return value.view(shape[:-1]) if reduction == "none" and len(shape) != 2 else value, sum_of_s, counted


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
    """A kernel has found the gradient along with the value, so the backward pass only scales it."""

    @staticmethod
    def forward(ctx: Any, pred: Tensor, found: tuple[Any, ...]) -> Tensor:
        value, ctx.gradient, ctx.kernel, target, weight, ctx.options = found
        ctx.save_for_backward(pred, target, weight)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        gradient, ctx.gradient = ctx.gradient, None  # scaled in place and given away, so it serves once
        differentiable = torch.is_grad_enabled()
        by_kernel = not differentiable and backends.is_ordinary(upstream)  # a batch of passes is not
        if by_kernel and gradient is None:  # a second pass. It gets None if plain torch has taken over since
            gradient = ctx.kernel(*ctx.saved_tensors, ctx.options, True)[1]
        if not by_kernel or gradient is None:
            pred, target, weight = ctx.saved_tensors
            with torch.enable_grad():
                value = plain.loss(pred, target, weight, ctx.options, False)[0]
            (gradient,) = torch.autograd.grad(value, pred, upstream, create_graph=differentiable)
        elif upstream.ndim or not upstream.is_cpu or upstream.item() != 1:  # looking is free on the CPU only
            gradient.mul_(upstream.unsqueeze(1) if upstream.ndim else upstream)
        return gradient, None
