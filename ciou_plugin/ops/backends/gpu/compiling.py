"""The geometry as Triton sees it, and what the kernels share."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from ciou_plugin.ops.backends.binding import bind

# For annotations, which Triton evaluates. A Tile may also be a tuple of them.
Address: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

# A fused multiply-add rounds differently from the CPU, which could change the fate of a box at a threshold.
OPTIONS = {"enable_fp_fusion": False}


@triton.jit
def _atan(t: Tile) -> Tile:
    return geometry.atan_series(t)


@triton.jit
def _power(x: Tile, exponent: Tile) -> Tile:
    return tl.where(exponent == 1.0, x, tl.exp2(tl.log2(x) * exponent))


# Triton's interpreter swaps the contents of `tl` while it runs, so these cannot be bound directly.
@triton.jit
def _abs(x: Tile) -> Tile:
    return tl.abs(x)


@triton.jit
def _div(a: Tile, b: Tile) -> Tile:
    return tl.div_rn(a, b)  # `/` is approximate


@triton.jit
def _exp(x: Tile) -> Tile:
    return tl.exp(x)


@triton.jit
def _maximum(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b)


@triton.jit
def _minimum(a: Tile, b: Tile) -> Tile:
    return tl.minimum(a, b)


@triton.jit
def _where(mask: Tile, a: Tile, b: Tile) -> Tile:
    return tl.where(mask, a, b)


@triton.jit
def _same(x: Tile) -> Tile:
    return x


@triton.jit
def load_boxes(boxes: Address, rows: Tile, mask: Tile) -> Tile:
    """The four edges of each of `rows`, which has any shape. Masked rows are empty boxes."""
    first = boxes + 4 * rows
    return (
        tl.load(first, mask, 0.0),
        tl.load(first + 1, mask, 0.0),
        tl.load(first + 2, mask, 0.0),
        tl.load(first + 3, mask, 0.0),
    )


geometry = bind(
    triton.jit,
    constant=tl.constexpr,
    tl=tl,  # Triton's interpreter looks for it
    Values=Tile,
    Box=Tile,
    Partials=Tile,
    absolute=_abs,
    atan=_atan,
    detach=_same,
    div=_div,
    exp=_exp,
    maximum=_maximum,
    minimum=_minimum,
    power=_power,
    where=_where,
)


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any) -> None:
    """Run `kernel` on the device of its `first` argument."""
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *arguments, **OPTIONS)
