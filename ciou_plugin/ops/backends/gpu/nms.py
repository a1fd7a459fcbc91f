"""Every variant of the NMS in one kernel, in linear memory, with one wait for the device: to learn the output's size.

The sorted boxes are cut into tiles, one for each program. A program compares its tile with the earlier ones
of the same labels, and waits for an earlier tile's verdict only where boxes overlap. It then decides its own
tile by the paper's matrix iteration, and publishes the survivors as bits of one word. Programs draw their
tiles from a counter, so the tile that one waits for always belongs to a program that is already running.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ciou_plugin.ops.backends.gpu.compiling import Address, Tile, geometry, launch, load_boxes
from ciou_plugin.ops.backends.plain import Kept
from ciou_plugin.ops.options import DECAYS, NMSOptions, Rule

NO_DECAY = tl.constexpr(DECAYS.index(None))
TILE = tl.constexpr(32)  # boxes. Their bits must fit a word.
# The words that programs share. One verdict for each tile follows them. Nothing else is shared, so no fence is needed.
KEPT, NEGATIVE, TICKET, VERDICTS = (tl.constexpr(word) for word in range(4))
COUNTING_UP_TO = 8192  # boxes. Counting takes N² steps, but one launch where two sorts and their gathers take many.
COLUMNS = tl.constexpr(128)  # the boxes that a tile is counted against at once


@triton.jit
def _load_keys(scores: Address, rows: Tile, count: int) -> Tile:
    score = tl.load(scores + rows, rows < count, 0.0)
    return tl.where(score == score, score, float("-inf"))  # NaN needs some place in the order


@triton.jit(do_not_specialize=["count"])
def _order_by_counting(scores: Address, labels: Address, order: Address, count: int) -> None:
    """A box's place is the number of boxes that come before it."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    score = _load_keys(scores, rows, count)[:, None]
    place = tl.zeros([TILE], tl.int32)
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


def _order_by(scores: Tensor, labels: Tensor | None) -> Tensor:
    """Indices by rising label, then falling score, then rising index. NaN scores stand anywhere within their label."""
    count = scores.shape[0]
    if count > COUNTING_UP_TO:
        order = scores.argsort(descending=True, stable=True)
        return order if labels is None else order[labels[order].argsort(stable=True)]
    order = scores.new_empty(count, dtype=torch.int64)
    launch(_order_by_counting, -(-count // TILE.value), scores, labels, order, count)
    return order


@triton.jit
def _load_tile(inputs: Tile, places: Tile) -> Tile:
    """The boxes at `places` in the order. One that is past the end or not finite is empty, so it meets no other."""
    boxes, scores, labels, order, count = inputs
    inside = places < count
    rows = tl.load(order + places, inside, 0)
    box, score = load_boxes(boxes, rows, inside), tl.load(scores + rows, inside, 0.0)
    valid = inside & (box[0] * 0.0 + box[1] * 0.0 + box[2] * 0.0 + box[3] * 0.0 + score * 0.0 == 0.0)
    box = (
        tl.where(valid, box[0], 0.0),
        tl.where(valid, box[1], 0.0),
        tl.where(valid, box[2], 0.0),
        tl.where(valid, box[3], 0.0),
    )
    return box, tl.where(valid, score, 0.0), tl.load(labels + rows, inside, 0), valid, rows


@triton.jit
def _first_place(labels: Address, order: Address, low: Tile, high: Tile, label: Tile, PAST: tl.constexpr) -> Tile:
    """By bisection, the first place from `low` to `high` that has `label` or, if PAST, a higher one."""
    while low < high:
        middle = (low + high) // 2
        found = tl.load(labels + tl.load(order + middle))
        below = found <= label if PAST else found < label
        low, high = tl.where(below, middle + 1, low), tl.where(below, high, middle)
    return low


@triton.jit
def _across(box: Tile) -> Tile:
    return box[0][None, :], box[1][None, :], box[2][None, :], box[3][None, :]


@triton.jit
def _down(box: Tile) -> Tile:
    return box[0][:, None], box[1][:, None], box[2][:, None], box[3][:, None]


@triton.jit
def _any(mask: Tile, axis: tl.constexpr) -> Tile:
    return tl.max(mask.to(tl.int32), axis) != 0


@triton.jit
def _find_survivors(suppressed: Tile, candidates: Tile) -> Tile:
    """Cluster-NMS within a tile: only survivors suppress, repeated until nothing changes."""
    survivors, changed = candidates, tl.full([], True, tl.int1)
    while changed:
        update = candidates & ~_any(suppressed & survivors[None, :], 1)
        survivors, changed = update, _any(update != survivors, 0)
    return survivors


@triton.jit(do_not_specialize=["count"])
def _nms(
    boxes: Address,
    scores: Address,
    labels: Address,
    order: Address,
    shared: Address,
    final: Address,
    moved: Address,
    count: int,
    rule: Tile,
) -> None:
    """Write each box's `final` score, which is -inf if it is dropped, and its `moved` edges if there is a merge."""
    inputs = boxes, scores, labels, order, count
    lane = tl.arange(0, TILE)
    bit = tl.full([TILE], 2, tl.int64) << lane.to(tl.int64)  # bit 0 says that the verdict is in
    tile = tl.atomic_add(shared + TICKET, 1, sem="relaxed").to(tl.int32)
    top = tile * TILE
    box, score, label, valid, rows = _load_tile(inputs, top + lane)
    own = _down(box)  # in each matrix, a row is one of this tile's boxes
    alive = valid
    factors = tl.full([TILE, TILE], 1.0, tl.float32)

    # The earlier tiles, and last of all this one.
    left = _first_place(labels, order, top * 0, top, tl.load(labels + tl.load(order + top)), False) // TILE * TILE
    while left <= top:
        earlier = _load_tile(inputs, left + lane)
        x, y = geometry.axes(_across(earlier[0]), own)
        paired = (earlier[2][None, :] == label[:, None]) & (left + lane[None, :] < top + lane[:, None])
        iou = tl.where(paired, geometry.overlap_of(x, y)[0], 0.0)
        if tl.max(iou) > rule.reach:
            suppressed = geometry.closeness(x, y, iou, rule) > rule.iou_threshold
            if left < top:
                verdict = tl.atomic_add(shared + VERDICTS + left // TILE, 0, sem="relaxed")
                while verdict == 0:
                    verdict = tl.atomic_add(shared + VERDICTS + left // TILE, 0, sem="relaxed")
                acting = (verdict & bit) != 0
                alive = alive & ~_any(suppressed & acting[None, :], 1)
            else:
                acting = _find_survivors(suppressed, alive)
                alive = acting
            if rule.decay != NO_DECAY:
                factor = geometry.decay_factor(x, y, iou, rule)
                factors *= tl.where(acting[None, :], factor, 1.0)
        left += TILE
    tl.atomic_xchg(shared + VERDICTS + tile, tl.sum(tl.where(alive, bit, 0)) + 1, sem="relaxed")

    kept, new_score = alive, score
    if rule.decay != NO_DECAY:
        new_score = score * tl.min(tl.cumprod(factors, 1), 1)  # the product, as no factor is above 1
        kept = valid
    kept = kept & geometry.high_enough(score, new_score, rule)
    tl.store(final + rows, tl.where(kept, new_score, float("-inf")), top + lane < count)
    tl.atomic_add(shared + KEPT, tl.sum(kept.to(tl.int64)), sem="relaxed")
    tl.atomic_add(shared + NEGATIVE, tl.sum((score < 0.0).to(tl.int64)), sem="relaxed")
    if moved is not None:
        _merge(inputs, top, box, score, label, alive, moved + 4 * rows, rule)


@triton.jit
def _merge(
    inputs: Tile, top: Tile, box: Tile, score: Tile, label: Tile, alive: Tile, moved: Address, rule: Tile
) -> None:
    """Move the survivors of the tile at `top` towards the later boxes that are close to them."""
    _, _, labels, order, count = inputs
    lane = tl.arange(0, TILE)
    own = _down(box)
    bottom = tl.minimum(top + TILE, count)
    end = _first_place(labels, order, bottom, count, tl.load(labels + tl.load(order + bottom - 1)), True)
    zero = tl.zeros([TILE], tl.float32)
    mass, x1, y1, x2, y2 = zero + 1.0, zero, zero, zero, zero
    left = top
    while left < end:
        later = _load_tile(inputs, left + lane)
        other = _across(later[0])
        x, y = geometry.axes(own, other)
        paired = alive[:, None] & (later[2][None, :] == label[:, None]) & (left + lane[None, :] > top + lane[:, None])
        iou = tl.where(paired, geometry.overlap_of(x, y)[0], 0.0)
        if tl.max(iou) > rule.merge_threshold:
            X = geometry.closeness(x, y, iou, rule)
            weight = geometry.merge_weight(X, score[:, None], later[1][None, :], rule)
            mass += tl.sum(weight, 1)
            x1 += tl.sum(weight * (other[0] - own[0]), 1)
            y1 += tl.sum(weight * (other[1] - own[1]), 1)
            x2 += tl.sum(weight * (other[2] - own[2]), 1)
            y2 += tl.sum(weight * (other[3] - own[3]), 1)
        left += TILE
    pull = x1, y1, x2, y2
    for edge in tl.static_range(4):
        tl.store(moved + edge, box[edge] + pull[edge] / mass, top + lane < count)


@lru_cache
def _for_triton(rule: Rule) -> Rule:
    """With each choice as a constant, so that its branches are chosen when compiling. The cap is not the kernel's."""
    return Rule(*(tl.constexpr(each) if isinstance(each, int) else each for each in rule._replace(max_num=0)))


def nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions) -> Kept | None:
    """What `plain.nms` gives. The tensors are contiguous."""
    count = scores.shape[0]
    tiles = -(-count // TILE.value)
    order = _order_by(scores, labels)
    labels = torch.zeros_like(order) if labels is None else labels
    shared, final = order.new_zeros(VERDICTS.value + tiles), torch.empty_like(scores)
    moved = None if options.merge_threshold is None else torch.empty_like(boxes)
    launch(_nms, tiles, boxes, scores, labels, order, shared, final, moved, count, _for_triton(options.rule))
    order = _order_by(final, None)
    kept, negative = shared[: TICKET.value].tolist()
    if negative and options.weighs_scores:
        return None
    keep = order[: min(kept, options.rule.max_num)]
    return (boxes if moved is None else moved).index_select(0, keep), final.index_select(0, keep), keep
