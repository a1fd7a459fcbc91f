"""Predicting on a large image in overlapping tiles, and joining what they find.

Each tile is a view of the image, and so is the whole image, which shows the objects that are larger than a tile. Two
views have found the same object if their boxes agree within the part that both see. That also pairs the pieces of an
object that a tile's border cuts, which an NMS over all boxes would keep apart.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from hotcoco import mask as rle
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array, csgraph

from ciou_plugin.data.masks import as_text
from ciou_plugin.data.records import Detections

OVERLAP = 0.2  # of a tile, at least
SAME_OBJECT = 0.5  # the IoU above which two views agree
MARGIN = 0.01  # of a view: a box that ends this close to its border is cut by it
OUTWARDS = np.array([-1, -1, 1, 1])  # for x1, y1, x2, y2


def predict_in_tiles(
    predict: Callable[[list[np.ndarray]], Iterable[Detections]], pixels: np.ndarray, size: int
) -> Detections:
    """The detections in `pixels`, best first, from square tiles of that `size` and from the whole image."""
    height, width = pixels.shape[:2]
    tiles = [(x1, y1, x2, y2) for y1, y2 in _spans(height, size) for x1, x2 in _spans(width, size)]
    views = np.array(list(dict.fromkeys([(0, 0, width, height), *tiles])))
    found = list(predict([pixels[y1:y2, x1:x2] for x1, y1, x2, y2 in views]))
    return _joined(found, views) if len(views) > 1 else found[0]


def _spans(length: int, size: int) -> list[tuple[int, int]]:
    steps = max(math.ceil((length - size) / (size * (1 - OVERLAP))), 0)
    return [(start, min(start + size, length)) for start in np.linspace(0, length - size, steps + 1, dtype=int)]


def _joined(found: list[Detections], views: np.ndarray) -> Detections:
    boxes, scores, labels = (np.concatenate(column) for column in zip(*(each[:3] for each in found), strict=True))
    view_of = np.repeat(np.arange(len(views)), [len(each.scores) for each in found])
    borders = views[view_of]
    boxes = boxes + borders[:, [0, 1, 0, 1]]
    is_cut = (borders != views[0]) & ((borders - boxes) * OUTWARDS < MARGIN * (views[1, 2:] - views[1, :2]).max())
    count, group = _groups(boxes, scores, labels, view_of, views)

    # Each edge of an object is the mean of those that no border cuts. With none, it is a fragment, and is dropped.
    weights = ~is_cut * scores[:, None].astype(float) ** 2
    total, mass = np.zeros((2, count, 4))
    np.add.at(total, group, weights * boxes)
    np.add.at(mass, group, weights)
    by_score = np.argsort(-scores, kind="stable")
    best = by_score[np.sort(np.unique(group[by_score], return_index=True)[1])]
    best = best[mass[group[best]].all(axis=1)]
    masks = None
    if found[0].rles is not None:
        pieces = [mask for each in found for mask in each.rles or ()]
        members = (np.flatnonzero(group == group[row]) if is_cut[row].any() else [row] for row in best)
        masks = [as_text(rle.merge([_placed(pieces[at], borders[at], views[0]) for at in each])) for each in members]
    return Detections((total[group[best]] / mass[group[best]]).astype(np.float32), scores[best], labels[best], masks)


def _groups(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, view_of: np.ndarray, views: np.ndarray
) -> tuple[int, np.ndarray]:
    """The number of objects, and each box's object. A box pairs with at most one of each other view."""
    rows_of = np.split(np.arange(len(boxes)), np.searchsorted(view_of, np.arange(1, len(views))))
    pairs = [np.zeros((2, 0), int)]
    for (first, a), (second, b) in itertools.combinations(zip(rows_of, views.tolist(), strict=True), 2):
        low, high = [max(a[0], b[0]), max(a[1], b[1])], [min(a[2], b[2]), min(a[3], b[3])]
        if low[0] < high[0] and low[1] < high[1] and len(first) and len(second):
            seen = (boxes[rows].clip(low * 2, high * 2) for rows in (first, second))
            sized = (np.hstack([each[:, :2], each[:, 2:] - each[:, :2]]) for each in seen)
            iou = np.asarray(rle.iou(*sized, [False] * len(second)))
            same = (iou > SAME_OBJECT) & (labels[first, None] == labels[second])
            i, j = linear_sum_assignment(same * iou * np.outer(scores[first], scores[second]), maximize=True)
            pairs.append(np.stack([first[i], second[j]])[:, same[i, j]])
    links = np.hstack(pairs)
    return csgraph.connected_components(coo_array((np.ones(links.shape[1]), links), (len(boxes),) * 2), False)


def _placed(mask: dict[str, Any], view: np.ndarray, whole: np.ndarray) -> dict[str, Any]:
    """A view's mask in the whole image. Only its runs are moved, so no array of the image's size is needed."""
    width, height = whole[2:].tolist()
    columns, rows = np.nonzero(np.diff(rle.decode(mask).T, prepend=0, append=0))
    runs = np.diff((columns + view[0]) * height + rows + view[1], prepend=0, append=width * height)
    return rle.frPyObjects({"size": [height, width], "counts": runs.tolist()}, height, width)
