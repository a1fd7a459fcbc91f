"""The loss with its gradient, and all similarities of two sets of boxes.

Each is one launch, with no wait for the device and no memory but the result's.
"""

import triton
import triton.language as tl
from torch import Tensor

from ciou_plugin.ops.backends.binding import formula
from ciou_plugin.ops.backends.gpu.compiling import Address, Tile, geometry, launch, load_boxes
from ciou_plugin.ops.backends.plain import LossOptions, LossResult
from ciou_plugin.ops.loss_table import Settings

ROWS, PAIRS = tl.constexpr(256), tl.constexpr(1024)  # for each program of the loss, and of the similarities


@triton.jit(do_not_specialize=["count"])
def _loss(
    pred: Address,
    target: Address,
    weight: Address,
    mean: Address,
    values: Address,
    gradient: Address,
    sums: Address,
    count: int,
    settings: Tile,
    scale: float,
    PENALTY: tl.constexpr,
    PENALTY_GRAD: tl.constexpr,
    WEIGHT_AXES: tl.constexpr,
    TOTAL: tl.constexpr,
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
    x, y = geometry.loss_axes(a, b)
    value, iou = geometry.loss_of(x, y, PENALTY, settings)
    factor = factor * scale
    if mean is not None:
        factor = factor * geometry.focus(iou, tl.load(mean))
        sound = used & (value >= 0.0)  # not NaN
        tl.store(sums + 2 * tl.program_id(0), tl.sum(tl.where(sound, 1.0 - iou, 0.0)))
        tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(tl.where(sound, 1.0, 0.0)))
    value = value * factor
    if TOTAL:
        tl.store(values + tl.program_id(0), tl.sum(value))
    else:
        tl.store(values + rows, value, inside)
    if gradient is not None:
        grad = geometry.loss_gradient(a, b, PENALTY_GRAD, settings)
        for edge in tl.static_range(4):
            tl.store(gradient + 4 * rows + edge, grad[edge] * factor, inside)


def loss(pred: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, grad: bool) -> LossResult:
    """What `cpu.loss.loss` gives. Programs' sums are added by torch, as atomic adds would differ from run to run."""
    kind, settings, mean, scale, total = options
    count = pred.shape[0]
    programs = max(-(-count // ROWS.value), 1)
    values = pred.new_empty(count if not total else programs if programs > 1 else ())
    gradient = pred.new_empty(count, 4) if grad else None
    if mean is not None:
        mean = mean.to(pred) if isinstance(mean, Tensor) else pred.new_full((), mean)
    sums = None if mean is None else pred.new_empty(programs, 2)
    constants = *formula(geometry, kind).values(), 0 if weight is None else weight.ndim, total
    launch(_loss, programs, pred, target, weight, mean, values, gradient, sums, count, settings, scale, *constants)
    sum_of_s, counted = (None, None) if sums is None else sums.sum(0).unbind()
    return values.sum() if total and programs > 1 else values, gradient, sum_of_s, counted


@triton.jit(do_not_specialize=["rows", "columns"])
def _overlap(
    first: Address, second: Address, result: Address, rows: int, columns: int, settings: Tile, PENALTY: tl.constexpr
) -> None:
    pairs = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    row = pairs // columns
    inside = row < rows
    a, b = load_boxes(first, row, inside), load_boxes(second, pairs - row * columns, inside)
    x, y = geometry.loss_axes(a, b)
    tl.store(result + pairs, geometry.similarity(x, y, PENALTY, settings), inside)


def overlap(first: Tensor, second: Tensor, kind: str, settings: Settings) -> Tensor:
    """Of contiguous boxes."""
    result = first.new_empty(len(first), len(second))
    penalty = formula(geometry, kind)["penalty"]
    launch(_overlap, -(-result.numel() // PAIRS.value), first, second, result, *result.shape, settings, penalty)
    return result


@triton.jit
def _probe(word: Address) -> None:
    tl.store(word, 1.0)


def probe(word: Tensor) -> None:
    """The simplest kernel, to learn whether Triton knows a GPU at all.

    On one that it does not know, this fails with an exception from ptxas. A kernel that sums would make LLVM
    end the process before that.
    """
    launch(_probe, 1, word)
