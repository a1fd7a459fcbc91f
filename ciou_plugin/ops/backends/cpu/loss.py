"""The loss with its gradient in one pass, and all similarities of two sets of boxes, eight rows at a time."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from ciou_plugin.ops.backends.binding import formula
from ciou_plugin.ops.backends.cpu import lanes
from ciou_plugin.ops.backends.cpu.compiling import NUMPY_TYPES, geometry, kernel, pointer, spread_box
from ciou_plugin.ops.backends.plain import LossOptions, LossResult
from ciou_plugin.ops.loss_table import Settings

penalty: Any = None  # each kind's kernel gets its own two
penalty_grad: Any = None


@cache
def _kernel_for(function: Any, kind: str) -> Any:
    """Once the kind is fixed, the compiler sees what value and gradient share."""
    return kernel(function, kind, **formula(geometry, kind))


def _loss(
    pred_address: int,
    target_address: int,
    count: int,
    weight_address: int,
    weights: int,
    settings: Settings,
    mean: float | None,
    scale: float,
    rows: Any,
    gradient: Any,
) -> tuple[float, float, float]:
    """Fill `rows` and `gradient`, which are empty where unused. Returns the sums of the loss, of S and of rows."""
    real = rows.dtype.type
    pred = carray(pointer(pred_address), 4 * count, real)
    target = carray(pointer(target_address), 4 * count, real)
    weight = carray(pointer(weight_address), weights, real)
    result, sum_of_s, counted, one = 0.0, 0.0, 0.0, lanes.spread(real(1))
    for row in range(0, count, lanes.WIDTH):
        if weights == count:
            factor = lanes.load_column(weight, row)[0]
        elif weights:
            each = lanes.load_boxes(weight, 4 * row)
            factor = 0.25 * ((each[0] + each[1]) + (each[2] + each[3]))
        else:
            factor = lanes.where(lanes.numbered(one) < count - row, one, 0.0)
        used = factor != 0.0
        value, grad = factor, (factor, factor, factor, factor)  # all 0, unless a row is used
        if lanes.bits(used):
            a, b = lanes.load_boxes(pred, 4 * row), lanes.load_boxes(target, 4 * row)
            x, y = geometry.loss_axes(a, b)
            value, iou = geometry.loss_of(x, y, penalty, settings)
            factor = factor * scale
            if mean is not None:
                factor = factor * geometry.focus(iou, mean)
                sound = used & (value >= 0.0)  # not NaN
                sum_of_s += lanes.total(lanes.where(sound, 1.0 - iou, 0.0))
                counted += lanes.total(lanes.where(sound, one, 0.0))
            value = lanes.where(used, value * factor, 0.0)
            result += lanes.total(value)
            if len(gradient):
                x1, y1, x2, y2 = geometry.loss_gradient(a, b, penalty_grad, settings)
                grad = (
                    lanes.where(used, x1 * factor, 0.0),
                    lanes.where(used, y1 * factor, 0.0),
                    lanes.where(used, x2 * factor, 0.0),
                    lanes.where(used, y2 * factor, 0.0),
                )
        if len(rows):
            lanes.store_rows(rows, row, (value,))
        if len(gradient):
            lanes.store_rows(gradient, 4 * row, grad)
    return result, sum_of_s, counted


def loss(pred: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, grad: bool) -> LossResult:
    """What `plain.loss` gives and, if `grad`, each row's gradient by `pred`. The tensors are contiguous."""
    kind, settings, mean, scale, total = options
    real, count = NUMPY_TYPES[pred.dtype], pred.shape[0]
    rows, gradient = np.empty(0 if total else count, real), np.empty((count if grad else 0, 4), real)
    weights = (0, 0) if weight is None else (weight.data_ptr(), weight.numel())
    mean = None if mean is None else float(mean)
    result, sum_of_s, counted = _kernel_for(_loss, kind)(
        pred.data_ptr(), target.data_ptr(), count, *weights, settings, mean, scale, rows, gradient
    )
    value = torch.from_numpy(np.array(result, real) if total else rows)
    return value, torch.from_numpy(gradient) if grad else None, sum_of_s, counted


def _overlap(first: Any, second: Any, settings: Settings, result: Any) -> None:
    edges = first.ravel()
    for i in range(len(first)):
        a, row = spread_box(edges, 4 * i, 1), result[i]
        for j in range(0, len(second), lanes.WIDTH):
            x, y = geometry.loss_axes(a, lanes.load_boxes(second, 4 * j))
            lanes.store_rows(row, j, (geometry.similarity(x, y, penalty, settings),))


def overlap(first: Tensor, second: Tensor, kind: str, settings: Settings) -> Tensor:
    """Of contiguous boxes."""
    result = first.new_empty(len(first), len(second))
    _kernel_for(_overlap, kind)(first.numpy(force=True), second.numpy(force=True), settings, result.numpy())
    return result
