"""The ways to write a box as four numbers. Ours is COCO's: [x, y, width, height] in pixels."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from ciou_plugin.data.faults import Faults
from ciou_plugin.errors import UserError

MAX_COORDINATE = 1e9
REMEDY = "write each box as four numbers, [x, y, width, height] in pixels"
# Under torchvision's names. With an "n" at its end, each stands for fractions of the image's size.
BOX_FORMATS = {"xywh": "left, top, width and height", "xyxy": "two corners", "cxcywh": "a centre and a size"}
FEWEST_OUTSIDE, MOST_JUDGED = 5, 50_000
UNKNOWN_SIZE = np.zeros(2)


def box_array(boxes: Sequence[tuple[float, ...] | None]) -> np.ndarray:
    """N x 4, with a row of NaN for whatever is not four numbers within the limit."""
    rows = [box if box and len(box) == 4 else (np.nan,) * 4 for box in boxes]
    array = np.fromiter(chain.from_iterable(rows), float, 4 * len(rows)).reshape(-1, 4)
    array[np.flatnonzero(~(np.abs(array) <= MAX_COORDINATE)) // 4] = np.nan
    return array


def to_xywh(boxes: np.ndarray, box_format: str, sizes: np.ndarray = UNKNOWN_SIZE) -> np.ndarray:
    """`sizes` holds the width and height of each box's image, or 0 where they are unknown."""
    if (form := box_format.removesuffix("n")) not in BOX_FORMATS:
        raise UserError(f"There is no box format {box_format!r}: choose from {', '.join(BOX_FORMATS)}.")
    if form != box_format and not sizes.all():
        raise UserError(f"{box_format} is in fractions: give the annotations' images their width and height.")
    if form != "xywh":
        first, second = boxes[:, :2], boxes[:, 2:]
        boxes = np.hstack([first, second - first] if form == "xyxy" else [first - second / 2, second])
    return boxes if form == box_format else boxes * np.tile(sizes, 2)


def outside(boxes: np.ndarray, box_format: str, sizes: np.ndarray) -> int:
    """How many boxes, read so, have a negative size or more than a quarter of a side beyond their image."""
    corner, extent = np.hsplit(to_xywh(boxes, box_format, sizes), 2)
    beyond = np.maximum(-corner, corner + extent - sizes) * (sizes > 0)
    return int(((beyond > extent / 4) | (extent < 0)).any(axis=1).sum())


def check_format(boxes: np.ndarray, usual: str, sizes: np.ndarray, faults: Faults, choose: str) -> None:
    """Stop where a file states no format, and its boxes fit their images only in another than the usual one.

    `choose` tells the user how to state it, and has a place for the formats' names.
    """
    step = len(boxes) // MOST_JUDGED + 1
    boxes, sizes = boxes[::step], sizes[::step]
    drawn = boxes[(sizes[:, 0] != 1) & boxes.any(axis=1)]
    tiny = drawn[(np.abs(drawn) <= 2).all(axis=1)]  # which leaves room for unclipped fractions
    if len(tiny) > len(drawn) / 2 and (tiny % 1).any():
        faults.add("the boxes are in fractions of their images", choose.format("xywhn, xyxyn or cxcywhn"))
        return
    counts = {form: outside(boxes, form, sizes) for form in BOX_FORMATS}
    rivals = [form for form, count in counts.items() if 10 * count <= counts[usual]]
    if rivals and counts[usual] >= FEWEST_OUTSIDE:
        meanings = " or ".join(BOX_FORMATS[form] for form in rivals)
        remedy = choose.format(f"{' or '.join(rivals)}, or {usual} to keep them as they are")
        faults.add(f"many boxes leave their images, but would fit them as {meanings}", remedy)
