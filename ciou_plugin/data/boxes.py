"""COCO's boxes, [x, y, width, height] in pixels, as annotation files and results files hold them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np

MAX_COORDINATE = 1e9
REMEDY = "write each box as four numbers, [x, y, width, height] in pixels"
ENOUGH_TO_TELL = 10


def box_array(boxes: Sequence[tuple[float, ...] | None]) -> np.ndarray:
    """N x 4, with a row of NaN for whatever is not four numbers within the limit."""
    rows = [box if box is not None and len(box) == 4 else (np.nan,) * 4 for box in boxes]
    array = np.fromiter(chain.from_iterable(rows), np.float64, 4 * len(rows)).reshape(-1, 4)
    array[np.flatnonzero(~(np.abs(array) <= MAX_COORDINATE)) // 4] = np.nan
    return array


def other_convention(boxes: np.ndarray, sizes: np.ndarray) -> str | None:
    """Boxes in another convention are valid one by one, and show only as a whole. `sizes` are their images'."""
    rows = (sizes[:, 0] > 1) & (boxes[:, 2] > 0) & (boxes[:, 3] > 0)
    if rows.any() and boxes.max(where=rows[:, None], initial=0) <= 1 and (boxes[rows, 2:] < 1).any():
        return "the boxes are in fractions of their images"
    near, far = boxes[:, :2], boxes[:, 2:]
    if rows.sum() >= ENOUGH_TO_TELL and (near <= far).all(where=rows[:, None]):
        overhanging = (near + far > 1.1 * sizes).any(axis=1)
        if overhanging[rows].mean() > 0.2:
            return "the boxes look like [x1, y1, x2, y2]"
    return None
