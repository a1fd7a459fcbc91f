"""The geometry as Triton sees it, and what the kernels share."""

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
def _power(x: Tile, exponent: Tile) -> Tile:
    return tl.where(exponent == 1.0, x, tl.exp2(tl.log2(x) * exponent))


@triton.jit
def _same(x: Tile) -> Tile:
    return x


def _builtin(name: str) -> Any:
    """A function of `tl`. The interpreter swaps those while it runs, so there each call looks it up."""
    if isinstance(_same, triton.JITFunction):
        return getattr(tl, name)
    return lambda *tiles: getattr(tl, name)(*tiles)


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
    absolute=_builtin("abs"),
    detach=_same,
    div=_builtin("div_rn"),  # `/` is approximate
    exp=_builtin("exp"),
    maximum=_builtin("maximum"),
    minimum=_builtin("minimum"),
    power=_power,
    where=_builtin("where"),
)
geometry.atan = geometry.atan_series


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any) -> None:
    """Run `kernel` on the device of its `first` argument."""
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *arguments, **OPTIONS)
