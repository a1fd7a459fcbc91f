"""All similarities of two sets of boxes, with no memory but the result's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ciou_plugin.ops.backends.cpu.compiling import geometry, kernel
from ciou_plugin.ops.backends.cpu.lanes import WIDTH, load_boxes, spread, store_rows


@kernel
def _overlap(first: Any, second: Any, kind: int, result: Any) -> None:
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
            store_rows(row, j, (geometry.similarity(a, b, kind),))


def overlap(first: Tensor, second: Tensor, kind: int) -> Tensor:
    """Of contiguous boxes."""
    result = torch.empty((len(first), len(second)), dtype=first.dtype, device="cpu")
    _overlap(first.numpy(force=True), second.numpy(force=True), kind, result.numpy())
    return result
