"""The order in which the NMS takes boxes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ciou_plugin.ops.backends.gpu.compiling import Address, Tile, launch

COUNTING_UP_TO = 8192  # boxes. Counting takes N² steps, but one launch where two sorts and their gathers take many.
ROWS, COLUMNS = 32, 128


@triton.jit
def _load_keys(scores: Address, rows: Tile, count: int) -> Tile:
    score = tl.load(scores + rows, rows < count, 0.0)
    return tl.where(score == score, score, float("-inf"))  # NaN needs some place in the order


@triton.jit(do_not_specialize=["count"])
def _order_by_counting(
    scores: Address, labels: Address, order: Address, count: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A box's place is the number of boxes that come before it."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    score = _load_keys(scores, rows, count)[:, None]
    place = tl.zeros([ROWS], tl.int32)
    left = 0
    while left < count:
        columns = left + tl.arange(0, COLUMNS)
        other = _load_keys(scores, columns, count)[None, :]
        before = (other > score) | ((other == score) & (columns[None, :] < rows[:, None]))
        if labels is not None:
            label = tl.load(labels + rows, rows < count, 0)[:, None]
            other_label = tl.load(labels + columns, columns < count, 0)[None, :]
            before = (other_label < label) | ((other_label == label) & before)
        place += tl.sum((before & (columns < count)[None, :]).to(tl.int32), 1)
        left += COLUMNS
    tl.store(order + place, rows, rows < count)


def order_by(scores: Tensor, labels: Tensor | None) -> Tensor:
    """Indices by rising label, then falling score, then rising index. NaN scores stand anywhere within their label."""
    count = scores.shape[0]
    if count > COUNTING_UP_TO:
        order = scores.argsort(descending=True, stable=True)
        return order if labels is None else order[labels[order].argsort(stable=True)]
    order = scores.new_empty(count, dtype=torch.int64)
    launch(_order_by_counting, -(-count // ROWS), scores, labels, order, count, ROWS, COLUMNS)
    return order
