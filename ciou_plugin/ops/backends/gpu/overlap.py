"""All similarities of two sets of boxes in one launch, with no memory but the result's."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ciou_plugin.ops.backends.binding import formula
from ciou_plugin.ops.backends.gpu.compiling import Address, Tile, geometry, launch, load_boxes
from ciou_plugin.ops.loss_table import Settings

PAIRS = 1024  # for each program


@triton.jit(do_not_specialize=["rows", "columns"])
def _overlap(
    first: Address,
    second: Address,
    result: Address,
    rows: int,
    columns: int,
    settings: Tile,
    PENALTY: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    row = pairs // columns
    inside = row < rows
    a, b = load_boxes(first, row, inside), load_boxes(second, pairs - row * columns, inside)
    x, y = geometry.loss_axes(a, b)
    tl.store(result + pairs, geometry.similarity(x, y, PENALTY, settings), inside)


def overlap(first: Tensor, second: Tensor, kind: str, settings: Settings) -> Tensor:
    """Of contiguous boxes."""
    result = first.new_empty((len(first), len(second)))
    penalty = formula(geometry, kind)["penalty"]
    launch(_overlap, -(-result.numel() // PAIRS), first, second, result, *result.shape, settings, penalty, PAIRS)
    return result
