"""One label's boxes, laid out for SIMD. Each survivor in turn acts on the later boxes that it overlaps.

The table is a flat array of blocks. A block holds eight boxes: their x1, then their y1, and so on. Few boxes
lie in order of rank, which is that of falling score. Many lie along a Z-order curve, under a packed R-tree.
Its nodes are blocks too, each lane holding the bounds and the highest rank of one block in the level below.
"""

from typing import Any

import numpy as np

from ciou_plugin.ops.backends.cpu.compiling import geometry, helper, index, inlined, spread_box
from ciou_plugin.ops.backends.cpu.lanes import WIDTH, bits, load, spread, store, total, where
from ciou_plugin.ops.backends.cpu.sorting import DIGIT_BITS, POSITION_BITS, bit_length, position_in, score_key, sort
from ciou_plugin.ops.options import NO_DECAY, NO_MERGE

# ROW is the box's row in the input, from 1, and is made negative to suppress the box. FINAL is its score so far.
X1, Y1, X2, Y2, RANK, ROW, SCORE, FINAL, BLOCK = range(0, 9 * WIDTH, WIDTH)
CHILD = ROW  # in a node, the number of the block below
CROWDED = 4 * WIDTH  # boxes in one square of a grid
TREE_FROM = 512  # boxes of one label; below this, looking at every block is faster


@inlined
def blocks_for(count: int) -> int:
    return (count + WIDTH - 1) // WIDTH


@inlined
def table_size(count: int) -> int:
    """In blocks. Each level of the tree is an eighth of the one below, rounded up."""
    return blocks_for(count) * 8 // 7 + 10


@inlined
def box_at(table: Any, block: int) -> Any:
    return load(table, block + X1), load(table, block + Y1), load(table, block + X2), load(table, block + Y2)


@inlined
def _spaced(number: int) -> int:
    """The 16 bits of `number`, with a 0 between each two."""
    number = (number | number << 8) & 0x00FF00FF
    number = (number | number << 4) & 0x0F0F0F0F
    number = (number | number << 2) & 0x33333333
    return (number | number << 1) & 0x55555555


@inlined
def _centre(boxes: Any, member: int) -> tuple[float, float]:
    """Halved, so that the difference of two cannot overflow."""
    box = index(member)
    return 0.25 * boxes[box, 0] + 0.25 * boxes[box, 2], 0.25 * boxes[box, 1] + 0.25 * boxes[box, 3]


@inlined
def _sort_along_curve(boxes: Any, members: Any, places: Any, keys: Any, space: Any) -> bool:
    """Sort `places` by their squares on a grid over those boxes, and note each square in `keys`.

    Return False, with nothing changed, if they all have one centre.
    """
    count, left, top, right, bottom = len(places), np.inf, np.inf, -np.inf, -np.inf
    for i in range(count):
        x, y = _centre(boxes, members[index(places[i])])
        left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
    extent = max(right - left, bottom - top)
    if extent < 1e-30:
        return False
    scale = ((1 << min(bit_length(count), DIGIT_BITS)) - 0.01) / extent  # as fine as two passes of the sort allow
    for i in range(count):
        x, y = _centre(boxes, members[index(places[i])])
        keys[i] = _spaced(int((x - left) * scale)) | _spaced(int((y - top) * scale)) << 1
    order = index(sort(keys, count, space))
    for i in range(order, order + count):
        position = position_in(space[i])
        space[i] = keys[position] << POSITION_BITS | places[position]
    for i in range(count):
        keys[i], places[i] = space[order + i] >> POSITION_BITS, position_in(space[order + i])
    return True


@helper
def _arrange(boxes: Any, members: Any, places: Any, keys: Any, space: Any) -> None:
    """Fill `places` with positions in `members`, neighbours side by side.

    A crowded square gets a grid of its own, so that a far box, which makes the first grid coarse, costs little.
    """
    count, start = len(places), 0
    for i in range(count):
        keys[i], places[i] = 0, i
    while start + CROWDED < count:
        if keys[index(start + CROWDED)] != keys[index(start)]:
            start += 1
            continue
        end = start + CROWDED
        while end < count and keys[index(end)] == keys[index(start)]:
            end += 1
        if not _sort_along_curve(boxes, members, places[start:end], keys[start:end], space):
            start = end


@inlined
def cell(position: int) -> int:
    """Where the fields of the box at `position` start."""
    position = index(position)
    return position // WIDTH * BLOCK + position % WIDTH


@inlined
def _clear(table: Any, block: int) -> None:
    """Make each lane an empty box whose rank is after no other."""
    for offset in range(BLOCK):
        table[block * BLOCK + offset] = -1.0


@inlined
def _add_level(table: Any, first: int, count: int) -> None:
    """Write the nodes over `count` blocks from `first` on, right after them."""
    _clear(table, first + count + blocks_for(count) - 1)
    for child in range(first, first + count):
        node, below = cell((first + count) * WIDTH + child - first), child * BLOCK
        x1, y1, x2, y2, rank = np.inf, np.inf, -np.inf, -np.inf, -1.0
        for lane in range(below, below + WIDTH):
            if table[lane + RANK] >= 0:
                x1, y1 = min(x1, table[lane + X1]), min(y1, table[lane + Y1])
                x2, y2, rank = max(x2, table[lane + X2]), max(y2, table[lane + Y2]), max(rank, table[lane + RANK])
        table[node + X1], table[node + Y1], table[node + X2], table[node + Y2] = x1, y1, x2, y2
        table[node + RANK], table[node + CHILD] = rank, child


@helper
def fill(table: Any, boxes: Any, scores: Any, members: Any, cells: Any, scratch: Any) -> int:
    """Lay out the boxes that `members` lists, and note the cell of each rank. Return the tree's root, or 0 for none."""
    count, (ranks, places, keys, space) = len(members), scratch
    for i in range(count):
        keys[i] = score_key(scores, index(members[i]))
    order = index(sort(keys, count, space))
    for rank in range(count):
        i = places[rank] = position_in(space[order + rank])
        ranks[i] = rank
    if count >= TREE_FROM:
        _arrange(boxes, members, places[:count], keys, space)
    first, blocks = 0, blocks_for(count)
    _clear(table, blocks - 1)
    for position in range(count):
        i, here = index(places[position]), cell(position)
        rank, member = index(ranks[i]), index(members[i])
        cells[rank] = here
        for edge, field in enumerate((X1, Y1, X2, Y2)):
            table[here + field] = boxes[member, edge]
        table[here + RANK], table[here + ROW] = rank, member + 1
        table[here + SCORE] = table[here + FINAL] = scores[member]
    while count >= TREE_FROM and blocks > 1:
        _add_level(table, first, blocks)
        first, blocks = first + blocks, blocks_for(blocks)
    return first


@inlined
def near(table: Any, root: int, leaves: int, a: Any, rank: int, reach: float, queue: Any) -> tuple[int, int]:
    """The span of `queue` that, on return, lists the blocks where a box after `rank` may act with `a`."""
    head, tail = 0, 1
    queue[0] = root
    # An IoU above `reach` needs that share of the width of `a`, and of its height. The 1% is for rounding.
    x, y = 0.99 * reach * (a[2] - a[0]), 0.99 * reach * (a[3] - a[1])
    a = a[0] + x, a[1] + y, a[2] - x, a[3] - y
    while head < tail and queue[index(head)] >= leaves:  # breadth first, so the leaves come last
        node = queue[index(head)] * BLOCK
        head += 1
        b = box_at(table, node)
        found = bits((b[0] < a[2]) & (b[1] < a[3]) & (b[2] > a[0]) & (b[3] > a[1]) & (load(table, node + RANK) > rank))
        child = int(table[index(node + CHILD)])
        for lane in range(WIDTH):  # with no branch to mispredict
            queue[index(tail)] = child + lane
            tail += found >> lane & 1
    return head, tail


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
def sweep(table: Any, root: int, cells: Any, rule: Any, scratch: Any, final: Any, moved: Any) -> None:
    """Take one label's boxes by rank. Write their `final` scores, and shift the merged ones in `moved`."""
    count, decays, merges, survivors = len(cells), rule.decay != NO_DECAY, rule.merge_threshold != NO_MERGE, 0
    for rank in range(count):
        here = index(cells[rank])
        row, alive = index(int(abs(table[here + ROW])) - 1), table[here + ROW] > 0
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
