"""COCO's boxes, [x, y, width, height] in pixels, as annotation files and results files hold them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np

MAX_COORDINATE = 1e9
REMEDY = "write each box as four numbers, [x, y, width, height] in pixels"
ENOUGH_TO_TELL, MOST_JUDGED = 10, 50_000


def box_array(boxes: Sequence[tuple[float, ...] | None]) -> np.ndarray:
    """N x 4, with a row of NaN for whatever is not four numbers within the limit."""
    rows = [box if box is not None and len(box) == 4 else (np.nan,) * 4 for box in boxes]
    array = np.fromiter(chain.from_iterable(rows), np.float64, 4 * len(rows)).reshape(-1, 4)
    array[np.flatnonzero(~(np.abs(array) <= MAX_COORDINATE)) // 4] = np.nan
    return array


def in_fractions(boxes: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether most boxes lie within two pixels of the origin, which leaves room for unclipped fractions."""
    boxes = boxes[(sizes[:, 0] != 1) & (np.abs(boxes).sum(axis=1) > 0)]
    tiny = boxes[(np.abs(boxes) <= 2).all(axis=1)]
    return bool(len(tiny) > len(boxes) / 2 and (tiny % 1).any())


def other_convention(boxes: np.ndarray, sizes: np.ndarray) -> str | None:
    """Annotations in another convention are valid one by one, and show only as a whole. `sizes` are their images'.

    Each test allows for strays: one box, or a small share of them.
    """
    step = len(boxes) // MOST_JUDGED + 1
    boxes, sizes = boxes[::step], sizes[::step]
    if in_fractions(boxes, sizes):
        return "the boxes are in fractions of their images"
    rows = (sizes[:, 0] > 1) & (boxes[:, 2] > 0) & (boxes[:, 3] > 0)
    first, second, sizes = boxes[rows, :2], boxes[rows, 2:], sizes[rows]
    if len(sizes) < ENOUGH_TO_TELL:
        return None

    def count(condition: np.ndarray) -> int:
        return int(condition.any(axis=1).sum())

    no_corners = count((first > second) | (second > 1.1 * sizes))
    if no_corners <= max(1, 0.05 * len(sizes)) and count(first + second > 1.1 * sizes) > 0.2 * len(sizes):
        return "the boxes look like [x1, y1, x2, y2]"

    # Objects at an image's edge give centres away: they stick out by just half their size.
    overhanging = first + second > sizes + 2
    margins = np.hstack([first - second / 2, sizes - first - second / 2])
    on_edge = count(overhanging & (np.abs(margins[:, 2:]) <= 1))
    if on_edge >= max(ENOUGH_TO_TELL, 0.05 * count(overhanging)) and count(margins < -2) <= on_edge / 5:
        return "the boxes look like [centre x, centre y, width, height]"
    return None
