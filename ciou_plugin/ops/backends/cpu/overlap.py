"""All similarities of two sets of boxes, with no memory but the result's."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ciou_plugin.ops.backends.binding import formula
from ciou_plugin.ops.backends.cpu.compiling import geometry, kernel
from ciou_plugin.ops.backends.cpu.lanes import WIDTH, load_boxes, spread, store_rows
from ciou_plugin.ops.loss_table import Settings

penalty: Any = None  # each kind's kernel gets its own


def _overlap(first: Any, second: Any, settings: Settings, result: Any) -> None:
    for i in range(len(first)):
        row = result[i]
        for j in range(0, len(second), WIDTH):
            b = load_boxes(second, 4 * j)
            a = (
                spread(first[i, 0], b[0]),
                spread(first[i, 1], b[0]),
                spread(first[i, 2], b[0]),
                spread(first[i, 3], b[0]),
            )
            x, y = geometry.loss_axes(a, b)
            store_rows(row, j, (geometry.similarity(x, y, penalty, settings),))


@cache
def _kernel_for(kind: str) -> Any:
    return kernel(_overlap, kind, **formula(geometry, kind))


def overlap(first: Tensor, second: Tensor, kind: str, settings: Settings) -> Tensor:
    """Of contiguous boxes."""
    result = torch.empty((len(first), len(second)), dtype=first.dtype, device="cpu")
    _kernel_for(kind)(first.numpy(force=True), second.numpy(force=True), settings, result.numpy())
    return result
