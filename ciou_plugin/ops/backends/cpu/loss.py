"""The loss and its gradient in one pass, eight rows at a time."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from ciou_plugin.ops.backends.cpu.compiling import NUMPY_TYPES, geometry, inlined, kernel, pointer
from ciou_plugin.ops.backends.cpu.lanes import (
    WIDTH,
    bits,
    load_boxes,
    load_column,
    numbered,
    spread,
    store_rows,
    total,
    where,
    zeros,
)


@inlined
def _loss(pred: Any, target: Any, weight: Any, kind: int, gate: float, scale: float, rows: Any, gradient: Any) -> float:
    """Return the sum, and fill `rows` and `gradient`. Those two and the flat `weight` are each empty where unused."""
    count, result, zero = len(pred), 0.0, zeros(pred)
    for row in range(0, count, WIDTH):
        if len(weight) == count:
            factor = load_column(weight, row)[0]
        elif len(weight):
            each = load_boxes(weight, 4 * row)
            factor = 0.25 * ((each[0] + each[1]) + (each[2] + each[3]))
        else:
            factor = where(numbered(zero) < count - row, spread(1.0, zero), 0.0)
        used = factor != 0.0
        value, grad = factor, (factor, factor, factor, factor)  # all 0, unless a row is used
        if bits(used):
            a, b = load_boxes(pred, 4 * row), load_boxes(target, 4 * row)
            factor = factor * scale
            value = where(used, geometry.loss(a, b, kind, gate) * factor, 0.0)
            result += total(value)
            if len(gradient):
                x1, y1, x2, y2 = geometry.loss_gradient(a, b, kind, gate)
                grad = (
                    where(used, x1 * factor, 0.0),
                    where(used, y1 * factor, 0.0),
                    where(used, x2 * factor, 0.0),
                    where(used, y2 * factor, 0.0),
                )
        if len(rows):
            store_rows(rows, row, (value,))
        if len(gradient):
            store_rows(gradient, 4 * row, grad)
    return result


@cache
def _kernel_for(dtype: torch.dtype, kind: int) -> tuple[Any, Any]:
    """With NumPy's name for the dtype. Once the kind is fixed, the compiler sees what value and gradient share."""
    real = NUMPY_TYPES[dtype]

    def run(
        pred: int,
        target: int,
        count: int,
        weight: int,
        weights: int,
        gate: float,
        scale: float,
        rows: Any,
        gradient: Any,
    ) -> float:
        a, b = carray(pointer(pred), (count, 4), real), carray(pointer(target), (count, 4), real)
        return _loss(a, b, carray(pointer(weight), weights, real), kind, gate, scale, rows, gradient)

    return kernel(run, dtype, kind), real


def loss(
    pred: Tensor, target: Tensor, weight: Tensor | None, kind: int, gate: float, scale: float, total: bool, grad: bool
) -> tuple[Tensor, Tensor | None]:
    """What `plain.loss.loss` gives and, if `grad`, each row's gradient by `pred`. The tensors are contiguous."""
    (run, real), count = _kernel_for(pred.dtype, kind), pred.shape[0]
    rows, gradient = np.empty(0 if total else count, real), np.empty((count if grad else 0, 4), real)
    weights = (0, 0) if weight is None else (weight.data_ptr(), weight.numel())
    result = run(pred.data_ptr(), target.data_ptr(), count, *weights, gate, scale, rows, gradient)
    return torch.from_numpy(np.array(result, real) if total else rows), torch.from_numpy(gradient) if grad else None
