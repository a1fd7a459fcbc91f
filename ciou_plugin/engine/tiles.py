"""Predicting on a large image in overlapping tiles, and joining what they find.

Each tile is a view of the image, and so is the whole image, which shows the objects that are larger than a
tile. Two views have found the same object if their boxes agree within the part that both see. That also pairs
the pieces of an object that a tile's border cuts, which an NMS over all boxes would keep apart.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from hotcoco import mask as rle

from ciou_plugin.data.boxes import to_xywh
from ciou_plugin.data.masks import as_text
from ciou_plugin.data.records import Detections, Image
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.predictor import Pixels, Predictor, size_of
from ciou_plugin.ops.checks import check_counts
from ciou_plugin.progress import note

OVERLAP = 0.2  # of a tile, at least
SAME_OBJECT = 0.5  # the IoU above which two views agree
MARGIN = 0.01  # of a tile: a box that ends this close to its border is cut by it
SMALLEST_TILE, MOST_TILES, MOST_SHRINKING = 32, 4000, 4


def predict_in_tiles(predictor: Predictor, images: Iterable[Pixels], tile: int | None) -> Iterator[Detections]:
    """Each image's detections, best first, from square tiles of that size and the whole image. None takes no tiles."""
    if tile is None:
        return predictor.predict(images)
    check_counts(SMALLEST_TILE, tile=tile)
    return (_one_image(predictor, image, tile) for image in images)


def note_if_shrunk(predictor: Predictor, image: Pixels, name: object) -> None:
    about = predictor.metadata
    sides = about.get("input_size") or predictor.shape(predictor.checked_input(image)) or [about.get("long_side")]
    if max(sides) and (times := max(size_of(image)) / max(sides)) > MOST_SHRINKING:
        note(f"{name} is shrunk {times:.1f} times for the detector, so small objects may vanish: `tile` slices it.")


def _one_image(predictor: Predictor, image: Pixels, tile: int) -> Detections:
    width, height = size_of(image)
    tiles = [(x1, y1, x2, y2) for y1, y2 in _spans(height, tile) for x1, x2 in _spans(width, tile)]
    if len(tiles) == 1:
        return next(predictor.predict([image]))
    if len(tiles) > MOST_TILES:
        raise UserError(f"An image of {width} x {height} would take over {MOST_TILES:,} tiles: give a larger `tile`.")
    if predictor.raw_pixels and isinstance(image, Image):
        raise UserError("The config reads each file's own values, so it cannot take tiles: drop `tile`.")
    image = predictor.pixels(image)
    views = np.array([(0, 0, width, height), *tiles])
    found = predictor.predict(np.ascontiguousarray(image[y1:y2, x1:x2]) for x1, y1, x2, y2 in views)
    return _joined(list(found), views, MARGIN * tile, predictor.class_agnostic)


def _spans(length: int, size: int) -> list[tuple[int, int]]:
    steps = max(math.ceil((length - size) / (size * (1 - OVERLAP))), 0)
    return [(start, min(start + size, length)) for start in np.linspace(0, length - size, steps + 1, dtype=int)]


def _joined(found: list[Detections], views: np.ndarray, margin: float, class_agnostic: bool) -> Detections:
    """One detection for each object. `views` holds the corners of each view, and first those of the whole image."""
    boxes, scores, labels = (np.concatenate(column) for column in zip(*(each[:3] for each in found), strict=True))
    view_of = np.repeat(np.arange(len(views)), [len(each.scores) for each in found])
    borders = views[view_of]
    boxes = boxes + borders[:, [0, 1, 0, 1]]
    is_cut = (borders != views[0]) & ((borders - boxes) * [-1, -1, 1, 1] < margin)
    count, group = _groups(boxes, scores, labels * (not class_agnostic), view_of, views)

    # Each edge of an object is the mean of those that no border cuts. With none, it is a fragment, and is dropped.
    weights = ~is_cut * scores[:, None].astype(float) ** 2
    total, mass = np.zeros((2, count, 4))
    np.add.at(total, group, weights * boxes)
    np.add.at(mass, group, weights)
    by_score = np.argsort(-scores, kind="stable")  # an object takes the score and label of its best box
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
    from scipy.optimize import linear_sum_assignment
    from scipy.sparse import csgraph, lil_array

    # In each pair of views that overlap, the boxes are clipped to the common part, and matched one to one.
    rows_of = np.split(np.arange(len(boxes)), np.searchsorted(view_of, np.arange(1, len(views))))
    starts_before = (views[:, None, :2] < views[None, :, 2:]).all(axis=2)
    links = lil_array((len(boxes), len(boxes)), dtype=bool)
    for a, b in np.argwhere(np.triu(starts_before & starts_before.T, 1)):
        if len(first := rows_of[a]) and len(second := rows_of[b]):
            low, high = np.tile(views[[a, b], :2].max(axis=0), 2), np.tile(views[[a, b], 2:].min(axis=0), 2)
            seen_by_a, seen_by_b = (to_xywh(boxes[rows].clip(low, high), "xyxy") for rows in (first, second))
            iou = rle.iou(seen_by_a, seen_by_b, [False] * len(second))
            same = (iou > SAME_OBJECT) & (labels[first, None] == labels[second])
            i, j = linear_sum_assignment(same * iou * np.outer(scores[first], scores[second]), maximize=True)
            links[first[i], second[j]] = same[i, j]
    return csgraph.connected_components(links, directed=False)


def _placed(mask: dict[str, Any], view: np.ndarray, whole: np.ndarray) -> dict[str, Any]:
    """A view's mask in the whole image. Only its runs are moved, so no array of the image's size is needed."""
    width, height = whole[2:].tolist()
    columns, rows = np.nonzero(np.diff(rle.decode(mask).T, prepend=0, append=0))
    runs = np.diff((columns + view[0]) * height + rows + view[1], prepend=0, append=width * height)
    return rle.frPyObjects({"size": [height, width], "counts": runs.tolist()}, height, width)
