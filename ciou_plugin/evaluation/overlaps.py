"""The pairs of a detection and an object, of one class in one image, whose IoU is enough for a match.

Only these pairs are held, never a matrix of all, so that time and memory follow the number of boxes.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from hotcoco.primitives import mask_iou

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.masks import Rle, to_rle

LOWEST_IOU = 0.5
PAIRS_AT_ONCE = 1 << 16


class Pairs(NamedTuple):
    detections: np.ndarray
    objects: np.ndarray
    iou: np.ndarray  # with a crowd, the share of the detection that it covers


def cells_of(dataset: Dataset, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A cell is one class in one image."""
    return images.astype(np.int64) * len(dataset.classes) + labels


def stable_order(keys: np.ndarray) -> np.ndarray:
    """For integers from 0. NumPy sorts those of 16 bits several times faster."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def place_among_equals(keys: np.ndarray) -> np.ndarray:
    """For each key, how many equal ones come before it."""
    order, rows = stable_order(keys), np.arange(len(keys))
    places = np.empty_like(rows)
    places[order] = rows - np.maximum.accumulate(rows * (np.diff(keys[order], prepend=-1) != 0))
    return places


def _joined(parts: list[Pairs]) -> Pairs:
    none = Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
    return Pairs(*map(np.concatenate, zip(none, *parts, strict=True)))


def box_pairs(
    cells: np.ndarray, boxes: np.ndarray, object_cells: np.ndarray, object_boxes: np.ndarray, crowd: np.ndarray
) -> Pairs:
    """At an IoU of a half, a detection spans its object's centre. A crowd may lie anywhere in the cell."""
    found, truth = _edges(boxes), _edges(object_boxes)
    centres = (truth[0] + truth[2]) / 2
    first, span = centres.min(initial=0), np.ptp(np.append(centres, 0)) + 1

    def place(cell: np.ndarray, x: np.ndarray) -> np.ndarray:
        return cell + np.clip((x - first) / (2 * span), 0, 0.5)

    slack = 0.01 * boxes[:, 2]  # for rounding
    searches = (
        (~crowd, place(object_cells, centres), place(cells, found[0] - slack), place(cells, found[2] + slack)),
        (crowd, object_cells, cells, cells),
    )
    parts = []
    for wanted, keys, low, high in searches:
        if not wanted.any():
            continue
        rows = np.flatnonzero(wanted)[np.argsort(keys[wanted])]
        for detection, at in _ranges(np.searchsorted(keys[rows], low), np.searchsorted(keys[rows], high, "right")):
            other = rows[at]
            iou = _box_iou(found.take(detection, axis=1), truth.take(other, axis=1), crowd[other])
            close = np.flatnonzero(iou >= LOWEST_IOU)
            parts.append(Pairs(detection[close], other[close], iou[close]))
    return _joined(parts)


def _edges(boxes: np.ndarray) -> np.ndarray:
    """Five rows: left, top, right, bottom and area."""
    x, y, width, height = boxes.T
    return np.stack([x, y, x + width, y + height, width * height])


def _ranges(starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Every (i, j) with starts[i] <= j < stops[i], a batch at a time."""
    counts = np.maximum(stops - starts, 0)
    before = np.cumsum(counts) - counts
    for first, last in pairwise([*np.flatnonzero(np.diff(before // PAIRS_AT_ONCE, prepend=-1)), len(counts)]):
        i = np.repeat(np.arange(first, last), counts[first:last])
        yield i, starts[i] + np.arange(len(i)) - (before[i] - before[first])


def _box_iou(found: np.ndarray, truth: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """In pycocotools' order of operations, so that an IoU that lies on a threshold falls on the same side."""
    width, height = np.maximum(np.minimum(found[2:4], truth[2:4]) - np.maximum(found[:2], truth[:2]), 0)
    shared = width * height
    whole = np.where(crowd, found[4], found[4] + truth[4] - shared)
    return np.divide(shared, whole, out=np.zeros_like(shared), where=shared > 0)


def mask_pairs(cells: np.ndarray, masks: list[Rle], object_cells: np.ndarray, dataset: Dataset) -> Pairs:
    """The detections' `cells` are sorted."""
    objects = dataset.objects
    if objects.masks is None:
        raise ValueError("read the data set with masks=True to score masks")
    order, parts = stable_order(object_cells), []
    object_cells = object_cells[order]
    for cell in np.intersect1d(cells, object_cells):
        start, stop = np.searchsorted(cells, [cell, cell + 1])
        rows = order[slice(*np.searchsorted(object_cells, [cell, cell + 1]))]
        size = dataset.sizes[objects.image[rows[0]]].tolist()
        truth = [to_rle(msgspec.json.decode(objects.masks[row]), *size) for row in rows]
        iou = mask_iou(masks[start:stop], truth, objects.crowd[rows])
        detection, other = np.nonzero(iou >= LOWEST_IOU)
        parts.append(Pairs(start + detection, rows[other], iou[detection, other]))
    return _joined(parts)
