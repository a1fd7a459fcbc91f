"""The NMS in linear memory: group the boxes by label, sweep a table of each group, and sort what is kept."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from ciou_plugin.ops.backends.cpu.compiling import NUMPY_TYPES, helper, index, inlined, kernel, pointer
from ciou_plugin.ops.backends.cpu.lanes import WIDTH
from ciou_plugin.ops.backends.cpu.sorting import position_in, score_key, sort, sorting_space
from ciou_plugin.ops.backends.cpu.table import BLOCK, fill, sweep, table_size
from ciou_plugin.ops.backends.plain import Kept
from ciou_plugin.ops.options import NO_MERGE, NMSOptions, Rule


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
            sweep(table, root, cells, rule, scratch, final, moved)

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
            for edge in range(4):
                kept[i, edge] = moved[row, edge]
        return negative, kept, kept_scores, keep

    return kernel(run, dtype)


def nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions) -> Kept | None:
    """What `plain.nms` gives. The tensors are contiguous."""
    size, labels_at = scores.numel(), 0 if labels is None else labels.data_ptr()
    negative, kept, final, keep = _kernel_for(boxes.dtype)(
        size, boxes.data_ptr(), scores.data_ptr(), labels_at, tuple(options.rule)
    )
    if negative and options.weighs_scores:
        return None
    return torch.from_numpy(kept), torch.from_numpy(final), torch.from_numpy(keep)
