"""The NMS in linear memory: each survivor, in order of score, acts on the later boxes that it overlaps."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ciou_plugin.ops.cpu.compiling import geometry, index, inlined, kernel
from ciou_plugin.ops.cpu.lanes import WIDTH, bits, load, prefetch, spread, store, total, where, zeros
from ciou_plugin.ops.cpu.sorting import position_in, score_key, sort, sorting_space
from ciou_plugin.ops.cpu.table import (
    BLOCK,
    FINAL,
    RANK,
    ROW,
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
    queue, close, touched = lists[0], lists[1], lists[2]
    zero = zeros(table)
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
        rows = load(table, block + ROW)
        store(table, block + ROW, where(threshold < X, -abs(rows), rows))
        if merge_threshold != NO_MERGE:
            weight = where(merge_threshold < X, X * load(table, block + SCORE), 0.0)
            mass = mass + weight
            x1, y1 = x1 + weight * (b[0] - a[0]), y1 + weight * (b[1] - a[1])
            x2, y2 = x2 + weight * (b[2] - a[2]), y2 + weight * (b[3] - a[3])
    if not bits(mass > 0.0):
        return 0.0, 0.0, 0.0, 0.0
    share = 1.0 / (table[here + SCORE] + total(mass))
    return total(x1) * share, total(y1) * share, total(x2) * share, total(y2) * share


@inlined
def _finite_rows(boxes: Any, scores: Any, rows: Any) -> tuple[int, bool]:
    """List them. Return their number, and whether one has a negative score."""
    count, negative = 0, False
    for i in range(len(scores)):
        x1, y1, x2, y2, score = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3], scores[i]
        finite = (x1 - x1) + (y1 - y1) + (x2 - x2) + (y2 - y2) == score - score
        rows[index(count)] = i
        count += finite
        negative |= finite & (score < 0)
    return count, negative


@kernel
def _nms(boxes: Any, scores: Any, labels: Any, min_score: float, limit: int, *settings: Any) -> Any:
    """Return whether a score is negative, then the kept boxes, scores and indices. `labels` may be empty."""
    size, decays, merges = len(scores), settings[3] != NO_DECAY, settings[6] != NO_MERGE
    columns, space = np.empty((4, size), np.int64), np.empty(sorting_space(size), np.int64)
    rows, keys, grouped, ranks = columns[0], columns[1], columns[2], columns[3]
    count, negative = _finite_rows(boxes, scores, rows)
    for i in range(count):
        keys[i] = labels[index(rows[i])] if len(labels) else 0
    order = index(sort(keys, count, space))
    for i in range(count):
        grouped[i] = rows[position_in(space[order + i])]

    blocks, cells = table_size(count), rows
    table, ious = np.empty(blocks * BLOCK, boxes.dtype), np.empty(blocks * WIDTH, boxes.dtype)
    lists = np.empty((3, blocks), np.int64)
    final = np.empty(size, scores.dtype)
    for i in range(size):
        final[i] = np.nan  # until the box is kept
    moved = boxes.copy() if merges else boxes
    floor = spread(min_score, zeros(table))  # rounded as the scores are
    end = 0
    while end < count:
        start, end = end, end + 1 if len(labels) else count
        while end < count and labels[index(grouped[index(end)])] == labels[index(grouped[index(start)])]:
            end += 1
        members = end - start
        root, survivors = fill(table, boxes, scores, grouped[start:end], cells, ranks, keys, space), 0
        for rank in range(members):
            here = index(cells[rank])
            if root:  # the cells lie far apart
                ahead = cells[index(min(rank + 8, members - 1))]
                for field in (X1, X2, ROW, FINAL):
                    prefetch(table, ahead + field)
            row, score = index(int(abs(table[here + ROW])) - 1), table[here + FINAL]
            alive = table[here + ROW] > 0
            if decays:
                final[row] = score if bits(floor < score) else np.nan
            if not alive:
                continue
            shift = _act(table, here, rank, root, blocks_for(members), settings, lists, ious)
            if merges:
                for edge in range(4):
                    moved[row, edge] += shift[edge]
            if not decays:
                final[row], survivors = score, survivors + 1
                if survivors >= limit:
                    break

    count = 0
    for i in range(size):
        rows[index(count)] = i
        count += not np.isnan(final[i])
    for i in range(count):
        keys[i] = score_key(final, index(rows[i]))
    order, count = index(sort(keys, count, space)), min(count, limit)
    kept, kept_scores, keep = np.empty((count, 4), boxes.dtype), np.empty(count, final.dtype), np.empty(count, np.int64)
    for i in range(count):
        row = keep[i] = index(rows[position_in(space[order + i])])
        kept_scores[i] = final[row]
        kept[i, 0], kept[i, 1], kept[i, 2], kept[i, 3] = moved[row, 0], moved[row, 1], moved[row, 2], moved[row, 3]
    return negative, kept, kept_scores, keep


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
