"""The NMS in linear memory: each survivor, in order of score, acts on the later boxes that it overlaps."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ciou_plugin.ops.cpu.compiling import geometry, index, inlined, kernel
from ciou_plugin.ops.cpu.lanes import WIDTH, bits, load, spread, store, total, where
from ciou_plugin.ops.cpu.sorting import sort_by, sort_by_falling_score
from ciou_plugin.ops.cpu.table import (
    ALIVE,
    BLOCK,
    FINAL,
    RANK,
    SCORE,
    X1,
    X2,
    Y1,
    Y2,
    blocks_for,
    box_at,
    fill,
    near,
    table_size,
)
from ciou_plugin.ops.options import NO_DECAY, NO_MERGE, NMSOptions

_NO_LABELS = np.empty(0, np.int64)


@inlined
def _act(table: Any, here: int, rank: int, root: int, leaves: int, settings: Any, lists: Any, ious: Any) -> Any:
    """Let the survivor in the cell `here` suppress, decay and merge. Return how far the merge moves its edges.

    A first loop lists the blocks that need more than an IoU. It has no branch, as none here could be predicted.
    """
    threshold, criterion, beta, decay, sigma, decay_beta, merge_threshold = settings
    queue, close, touched = lists
    zero = spread(0.0, load(table, 0))
    a = (
        spread(table[here + X1], zero),
        spread(table[here + Y1], zero),
        spread(table[here + X2], zero),
        spread(table[here + Y2], zero),
    )
    first, last = near(table, root, leaves, a, rank, queue) if root else ((rank + 1) // WIDTH, leaves)
    lowest = min(threshold, merge_threshold)
    closes = touches = 0
    for position in range(first, last):
        number = queue[index(position)] if root else position
        block = number * BLOCK
        iou = where(load(table, block + RANK) > rank, geometry.overlap(a, box_at(table, block))[0], 0.0)
        store(ious, number * WIDTH, iou)
        close[index(closes)] = touched[index(touches)] = number
        closes += bits(iou > lowest) != 0
        touches += bits(iou > 0.0) != 0

    if decay != NO_DECAY:
        for position in range(touches):
            block, iou = touched[position] * BLOCK, load(ious, touched[position] * WIDTH)
            factor = geometry.decay_factor(a, box_at(table, block), iou, decay, sigma, decay_beta)
            store(table, block + FINAL, load(table, block + FINAL) * factor)

    mass = x1 = y1 = x2 = y2 = zero
    for position in range(closes):
        block, iou = close[position] * BLOCK, load(ious, close[position] * WIDTH)
        b = box_at(table, block)
        X = geometry.closeness(a, b, iou, criterion, beta)
        store(table, block + ALIVE, where(threshold < X, 0.0, load(table, block + ALIVE)))
        if merge_threshold != NO_MERGE:
            weight = where(merge_threshold < X, X * load(table, block + SCORE), 0.0)
            mass = mass + weight
            x1, y1 = x1 + weight * (b[0] - a[0]), y1 + weight * (b[1] - a[1])
            x2, y2 = x2 + weight * (b[2] - a[2]), y2 + weight * (b[3] - a[3])
    if not bits(mass > 0.0):
        return 0.0, 0.0, 0.0, 0.0
    share = 1.0 / (table[here + SCORE] + total(mass))
    return total(x1) * share, total(y1) * share, total(x2) * share, total(y2) * share


@kernel
def _nms(boxes: Any, scores: Any, labels: Any, min_score: float, limit: int, *settings: Any) -> Any:
    """Return whether a score is negative, then the kept boxes, scores and indices. `labels` may be empty."""
    size, decay = len(scores), settings[3]
    space = np.empty((4, size), np.int64)
    order, keys, cells, ranks = space[0], space[1], space[2], space[3]
    final, moved = np.empty(size, scores.dtype), np.empty((size, 4), boxes.dtype)
    count, negative = 0, False
    for i in range(size):
        final[i] = np.nan  # until it is kept
        order[index(count)] = i
        finite = boxes[i, 0] * 0.0 + boxes[i, 1] * 0.0 + boxes[i, 2] * 0.0 + boxes[i, 3] * 0.0 + scores[i] * 0.0 == 0.0
        count += finite
        negative |= finite & (scores[i] < 0)
    sort_by_falling_score(scores, order, count, keys)
    for position in range(count):
        keys[position] = labels[index(order[position])] if len(labels) else 0
    sort_by(keys, order, count)

    blocks = table_size(count)
    table, ious = np.empty(blocks * BLOCK, boxes.dtype), np.empty(blocks * WIDTH, boxes.dtype)
    lists = np.empty(blocks, np.int64), np.empty(blocks, np.int64), np.empty(blocks, np.int64)
    floor = spread(min_score, load(table, 0))
    end = 0
    while end < count:
        start = end
        while end < count and keys[index(end)] == keys[index(start)]:
            end += 1
        members = order[start:end]
        root, leaves, survivors = fill(table, boxes, scores, members, cells, ranks), blocks_for(end - start), 0
        for rank in range(end - start):
            here, member = index(cells[rank]), index(members[rank])
            shift = 0.0, 0.0, 0.0, 0.0
            if table[here + ALIVE]:
                shift = _act(table, here, rank, root, leaves, settings, lists, ious)
                survivors += 1
            elif decay == NO_DECAY:
                continue
            moved[member, 0], moved[member, 1] = table[here + X1] + shift[0], table[here + Y1] + shift[1]
            moved[member, 2], moved[member, 3] = table[here + X2] + shift[2], table[here + Y2] + shift[3]
            score = table[here + FINAL]
            final[member] = score if (decay == NO_DECAY) | (bits(floor < score) != 0) else np.nan
            if decay == NO_DECAY and survivors >= limit:
                break

    count = 0
    for i in range(size):
        order[index(count)] = i
        count += not np.isnan(final[i])
    sort_by_falling_score(final, order, count, keys)
    count = min(count, limit)
    kept_boxes, kept_scores = np.empty((count, 4), boxes.dtype), np.empty(count, scores.dtype)
    keep = np.empty(count, np.int64)
    for position in range(count):
        member = keep[position] = index(order[position])
        kept_scores[position] = final[member]
        for edge in range(4):
            kept_boxes[position, edge] = moved[member, edge]
    return negative, kept_boxes, kept_scores, keep


def nms(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions
) -> tuple[Tensor, Tensor, Tensor] | None:
    """What `plain.nms.nms` gives. The tensors are contiguous."""
    values = scores.numpy()
    limit = len(values) if options.max_num is None else min(options.max_num, len(values))
    groups = _NO_LABELS if labels is None else labels.numpy()
    negative, kept, final, keep = _nms(boxes.numpy(), values, groups, options.min_score, limit, *options.numbers())
    if negative and options.weighs_scores:
        return None
    return torch.from_numpy(kept), torch.from_numpy(final), torch.from_numpy(keep)
