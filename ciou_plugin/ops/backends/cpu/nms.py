"""The NMS in linear memory: each survivor, in order of score, acts on the later boxes that it overlaps."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from ciou_plugin.ops.backends.cpu.compiling import (
    NUMPY_TYPES,
    geometry,
    helper,
    index,
    inlined,
    kernel,
    pointer,
    spread_box,
)
from ciou_plugin.ops.backends.cpu.lanes import WIDTH, bits, load, prefetch, spread, store, total, where
from ciou_plugin.ops.backends.cpu.sorting import position_in, score_key, sort, sorting_space
from ciou_plugin.ops.backends.cpu.table import (
    BLOCK,
    FINAL,
    RANK,
    ROW,
    SCORE,
    X1,
    X2,
    blocks_for,
    box_at,
    fill,
    near,
    table_size,
)
from ciou_plugin.ops.options import NO_DECAY, NO_MERGE, NMSOptions, Rule


@inlined
def _act(table: Any, here: int, rank: int, root: int, leaves: int, rule: Any, scratch: Any) -> Any:
    """Let the survivor in the cell `here` suppress, decay and merge. Return how far the merge moves its edges.

    A first loop lists the blocks that need more than an IoU. It has no branch, as none here could be predicted.
    """
    lists, ious = scratch
    queue, close, touched = lists[0], lists[1], lists[2]
    a = spread_box(table, here, WIDTH)
    first, last = near(table, root, leaves, a, rank, rule.reach, queue) if root else ((rank + 1) // WIDTH, leaves)
    lowest = min(rule.iou_threshold, rule.merge_threshold)
    closes = touches = 0
    for position in range(first, last):
        number = queue[index(position)] if root else position
        block = number * BLOCK
        x, y = geometry.axes(a, box_at(table, block))
        iou = where(load(table, block + RANK) > rank, geometry.overlap_of(x, y)[0], 0.0)
        store(ious, number * WIDTH, iou)
        close[index(closes)] = touched[index(touches)] = number
        closes += bits(iou > lowest) != 0
        touches += bits(iou > rule.decay_threshold) != 0

    if rule.decay != NO_DECAY:
        for position in range(touches):
            block, iou = touched[position] * BLOCK, load(ious, touched[position] * WIDTH)
            x, y = geometry.axes(a, box_at(table, block))
            factor = geometry.decay_factor(x, y, iou, rule)
            store(table, block + FINAL, load(table, block + FINAL) * factor)

    score = spread(table[here + SCORE])
    mass = x1 = y1 = x2 = y2 = spread(table.dtype.type(0))
    for position in range(closes):
        block, iou = close[position] * BLOCK, load(ious, close[position] * WIDTH)
        b = box_at(table, block)
        x, y = geometry.axes(a, b)
        X = geometry.closeness(x, y, iou, rule)
        rows = load(table, block + ROW)
        store(table, block + ROW, where(rule.iou_threshold < X, -abs(rows), rows))
        if rule.merge_threshold != NO_MERGE:
            weight = geometry.merge_weight(X, score, load(table, block + SCORE), rule)
            mass = mass + weight
            x1, y1 = x1 + weight * (b[0] - a[0]), y1 + weight * (b[1] - a[1])
            x2, y2 = x2 + weight * (b[2] - a[2]), y2 + weight * (b[3] - a[3])
    if not bits(mass > 0.0):
        return 0.0, 0.0, 0.0, 0.0
    share = 1.0 / (1.0 + total(mass))
    return total(x1) * share, total(y1) * share, total(x2) * share, total(y2) * share


@inlined
def _finite_rows(boxes: Any, scores: Any, rows: Any, final: Any) -> tuple[int, bool]:
    """List them, and mark every row as dropped so far. Return their number, and whether one has a negative score."""
    count, negative = 0, False
    for i in range(len(scores)):
        x1, y1, x2, y2, score = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3], scores[i]
        finite = (x1 - x1) + (y1 - y1) + (x2 - x2) + (y2 - y2) == score - score
        rows[index(count)], final[i] = i, -np.inf
        count += finite
        negative |= finite & (score < 0)
    return count, negative


@helper
def _group(labels: Any, rows: Any, keys: Any, space: Any, grouped: Any, ends: Any) -> tuple[int, int]:
    """Put `rows` in order of label, and list where each group `ends`. Return their number and the largest size."""
    count = len(rows)
    for i in range(count):
        keys[i] = labels[index(rows[i])] if len(labels) else 0
    order = index(sort(keys, count, space))
    groups = 0
    for i in range(count):
        position, following = position_in(space[order + i]), position_in(space[order + min(i + 1, count - 1)])
        grouped[i], ends[index(groups)] = rows[position], i + 1
        groups += (keys[position] != keys[following]) | (i == count - 1)
    largest = 0
    for group in range(groups):
        largest = max(largest, ends[group] - (ends[group - 1] if group else 0))
    return groups, largest


@inlined
def _row(table: Any, here: int) -> int:
    return index(int(abs(table[here + ROW])) - 1)


@inlined
def _sweep(table: Any, root: int, cells: Any, rule: Any, scratch: Any, final: Any, moved: Any) -> None:
    """Take one label's boxes by rank. Write their `final` scores, and shift the merged ones in `moved`."""
    count, decays, merges, survivors = len(cells), rule.decay != NO_DECAY, rule.merge_threshold != NO_MERGE, 0
    for rank in range(count):
        here = index(cells[rank])
        if root:  # the cells lie far apart, and so do their rows, which are known once a cell's ROW has arrived
            prefetch(table, cells[index(min(rank + 32, count - 1))] + ROW)
            soon = index(cells[index(min(rank + 12, count - 1))])
            for field in (X1, X2, FINAL):
                prefetch(table, soon + field)
            prefetch(final, _row(table, soon))
            prefetch(moved, 4 * _row(table, soon))
        row, alive = _row(table, here), table[here + ROW] > 0
        score, decayed = spread(table[here + SCORE]), spread(table[here + FINAL])
        kept = (bits(geometry.high_enough(score, decayed, rule)) != 0) & (alive | decays)
        final[row] = table[here + FINAL] if kept else -np.inf
        if alive:
            shift = _act(table, here, rank, root, blocks_for(count), rule, scratch)
            if merges:
                for edge in range(4):
                    moved[row, edge] += shift[edge]
            survivors += 1
            if survivors >= rule.max_num and not decays:
                return


@cache
def _kernel_for(dtype: torch.dtype) -> Any:
    real = NUMPY_TYPES[dtype]

    def run(size: int, boxes_at: int, scores_at: int, labels_at: int, numbers: Any) -> Any:
        """Return whether a score is negative, then the boxes, scores and indices that are kept."""
        rule = Rule(*numbers)  # Numba takes longer to tell the type of a named tuple
        boxes, scores = carray(pointer(boxes_at), (size, 4), real), carray(pointer(scores_at), size, real)
        labels = carray(pointer(labels_at), size if labels_at else 0, np.int64)
        words = np.empty(6 * size + sorting_space(size), np.int64)  # one block, which malloc keeps for the next call
        # Unpacking the rows of a reshaped block would be slower: Numba would not know that they are contiguous.
        rows, keys, grouped = words[:size], words[size : 2 * size], words[2 * size : 3 * size]
        ends, ranks, places = words[3 * size : 4 * size], words[4 * size : 5 * size], words[5 * size : 6 * size]
        space = words[6 * size :]
        final = np.empty(size, real)
        count, negative = _finite_rows(boxes, scores, rows, final)
        groups, largest = _group(labels, rows[:count], keys, space, grouped, ends)

        blocks = table_size(largest)
        table = np.empty(blocks * BLOCK, real)
        scratch = np.empty((3, blocks), np.int64), np.empty(blocks * WIDTH, real)
        moved = boxes if rule.merge_threshold == NO_MERGE else boxes.copy()
        for group in range(groups):
            members = grouped[ends[group - 1] if group else 0 : ends[group]]
            cells = rows[: len(members)]
            root = fill(table, boxes, scores, members, cells, (ranks, places, keys, space))
            _sweep(table, root, cells, rule, scratch, final, moved)

        count = 0
        for i in range(size):
            rows[index(count)] = i
            count += final[i] > -np.inf
        for i in range(count):
            keys[i] = score_key(final, index(rows[i]))
        order, count = index(sort(keys, count, space)), min(count, rule.max_num)
        kept, kept_scores, keep = np.empty((count, 4), real), np.empty(count, real), np.empty(count, np.int64)
        for i in range(count):
            keep[i] = rows[position_in(space[order + i])]
        for i in range(count):  # a loop of its own, so that the reads need not wait for each other
            row = index(keep[i])
            kept_scores[i] = final[row]
            kept[i, 0], kept[i, 1], kept[i, 2], kept[i, 3] = moved[row, 0], moved[row, 1], moved[row, 2], moved[row, 3]
        return negative, kept, kept_scores, keep

    return kernel(run, dtype)


def nms(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions
) -> tuple[Tensor, Tensor, Tensor] | None:
    """What `plain.nms` gives. The tensors are contiguous."""
    size, labels_at = scores.numel(), 0 if labels is None else labels.data_ptr()
    negative, kept, final, keep = _kernel_for(boxes.dtype)(
        size, boxes.data_ptr(), scores.data_ptr(), labels_at, tuple(options.rule)
    )
    if negative and options.weighs_scores:
        return None
    return torch.from_numpy(kept), torch.from_numpy(final), torch.from_numpy(keep)
