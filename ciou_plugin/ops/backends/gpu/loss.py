"""The loss and its gradient in one launch, with no wait for the device."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ciou_plugin.ops.backends.gpu.compiling import Address, geometry, launch, load_boxes

ROWS = 256  # for each program


@triton.jit(do_not_specialize=["count"])
def _loss(
    pred: Address,
    target: Address,
    weight: Address,
    values: Address,
    gradient: Address,
    count: int,
    gate: float,
    scale: float,
    KIND: tl.constexpr,
    WEIGHT_AXES: tl.constexpr,
    TOTAL: tl.constexpr,
    GRAD: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = rows < count
    if WEIGHT_AXES == 0:
        factor = tl.where(inside, 1.0, 0.0)
    elif WEIGHT_AXES == 1:
        factor = tl.load(weight + rows, inside, 0.0)
    else:
        each = load_boxes(weight, rows, inside)
        factor = 0.25 * ((each[0] + each[1]) + (each[2] + each[3]))
    used = factor != 0.0  # other rows are never read, so NaN in them cannot spread
    a, b = load_boxes(pred, rows, used), load_boxes(target, rows, used)
    factor = factor * scale
    value = geometry.loss(a, b, KIND, gate) * factor
    if TOTAL:
        tl.store(values + tl.program_id(0), tl.sum(value))
    else:
        tl.store(values + rows, value, inside)
    if GRAD:
        grad = geometry.loss_gradient(a, b, KIND, gate)
        for edge in tl.static_range(4):
            tl.store(gradient + 4 * rows + edge, grad[edge] * factor, inside)


def loss(
    pred: Tensor, target: Tensor, weight: Tensor | None, kind: int, gate: float, scale: float, total: bool, grad: bool
) -> tuple[Tensor, Tensor | None]:
    """What `cpu.loss.loss` gives. Programs' sums are added by torch, as atomic adds would differ from run to run."""
    count = pred.shape[0]
    programs = max(-(-count // ROWS), 1)
    values = pred.new_empty(count if not total else programs if programs > 1 else ())
    gradient = pred.new_empty((count, 4)) if grad else None
    axes = 0 if weight is None else weight.ndim
    launch(_loss, programs, pred, target, weight, values, gradient, count, gate, scale, kind, axes, total, grad, ROWS)
    return values.sum() if total and programs > 1 else values, gradient
