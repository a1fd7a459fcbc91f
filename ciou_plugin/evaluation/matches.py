"""Which detections are right at each IoU threshold, by COCO's rules. Every figure that we give follows from these."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from hotcoco import mask as rle

from ciou_plugin.data.records import IouType
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.overlaps import Pairs, box_pairs, cells_of, mask_pairs, place_among_equals, stable_order
from ciou_plugin.evaluation.results import Results

THRESHOLDS = 10
IOU_THRESHOLDS = np.linspace(0.5, 0.95, THRESHOLDS)
AT_50, AT_75 = 0, 5  # positions among them
EVERY_THRESHOLD = 2**THRESHOLDS - 1
SHARE_OF_THRESHOLDS = np.array([bits.bit_count() / THRESHOLDS for bits in range(EVERY_THRESHOLD + 1)])
SIZES = ("s", "m", "l")
AREAS = ((0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10))  # of all objects, and then of each size


class Matches(NamedTuple):
    """The detections of one run, class after class, each by falling score."""

    starts: np.ndarray  # class c is rows starts[c]:starts[c + 1]
    images: np.ndarray  # positions in the data set
    scores: np.ndarray
    hits: np.ndarray  # bit t: a true positive at IoU threshold t
    ignored: np.ndarray  # bit t: neither true nor false there, as on a crowd
    objects: np.ndarray  # classes x images: how many there are to find
    ranks: np.ndarray  # 0 for the best of its class in its image
    on_object: np.ndarray  # whether its IoU with any object of its class is 0.5 or more
    max_dets: int


def match(results: Results, iou_type: IouType, *, max_dets: int | None = None, by_size: bool = False) -> list[Matches]:
    """The matches of all objects and then, with `by_size`, those of each of `SIZES`.

    `max_dets` is by default the data set's. It limits each class of an image, or in LVIS the whole image.
    """
    dataset, with_masks = results.dataset, iou_type == "segm"
    if with_masks and results.masks is None and len(results):
        raise UserError("The detections have no masks: score their boxes, with the IoU type bbox.")
    objects, max_dets = dataset.objects, max_dets or dataset.max_dets
    object_cells = cells_of(dataset, objects.image, objects.labels)

    by_class = stable_order(results.image)  # equal scores go by image, and then by their order in the file
    by_class = by_class[np.argsort(-results.scores[by_class], kind="stable")]
    if lvis := dataset.federated:
        # Only an image's best detections count, and only of classes that its labellers found present or absent.
        by_class = by_class[place_among_equals(results.image[by_class]) < max_dets]
        checked = np.append(object_cells, cells_of(dataset, *lvis.negative.T))
        by_class = by_class[np.isin(cells_of(dataset, results.image, results.labels)[by_class], checked)]
    by_class = by_class[stable_order(results.labels[by_class])]
    rows = by_class[stable_order(results.image[by_class])]
    cells = cells_of(dataset, results.image[rows], results.labels[rows])
    ranks = place_among_equals(cells)
    counted = ranks < max_dets
    rows, cells, ranks = rows[counted], cells[counted], ranks[counted]

    boxes, masks = results.boxes.take(rows, axis=0), None
    if results.masks and (with_masks or results.sized_by_masks):
        masks = [results.masks[row] for row in rows.tolist()]
    # As in both hosts, a mask counts as small, medium or large by its own area, not by its box's.
    areas = rle.area(masks) if masks else boxes[:, 2] * boxes[:, 3]
    if with_masks:
        pairs = mask_pairs(cells, masks or [], object_cells, dataset)
    else:
        pairs = box_pairs(cells, boxes, object_cells, objects.boxes, objects.crowd)

    unscored = _outside(objects.areas)
    unscored[objects.crowd] = EVERY_THRESHOLD
    hits, excused = _assign(pairs, cells, unscored, objects.crowd)
    forgiven = _outside(areas)
    if lvis:
        forgiven[np.isin(cells, cells_of(dataset, *lvis.not_exhaustive.T))] = EVERY_THRESHOLD
    ignored = excused | (forgiven & ~hits)
    on_object = np.bincount(pairs.detections, minlength=len(rows)) > 0

    # Matching went image by image. The result goes class by class, without the detections over the cap.
    position = np.full(len(results), -1)
    position[rows] = np.arange(len(rows))
    order = position[by_class]
    by_class, order = by_class[order >= 0], order[order >= 0]
    labels, scores = results.labels[by_class], results.scores[by_class]
    images = results.image[by_class].astype(np.int32)
    hits, ignored, ranks, on_object = (each.take(order, axis=0) for each in (hits, ignored, ranks, on_object))

    def of_size(size: int) -> Matches:
        wanted = unscored[:, size] == 0
        counts = np.zeros((len(dataset.classes), len(dataset.image_ids)), np.int32)
        np.add.at(counts, (objects.labels[wanted], objects.image[wanted]), 1)
        at = np.flatnonzero(ignored[:, size] != EVERY_THRESHOLD)
        starts = np.searchsorted(labels[at], np.arange(len(counts) + 1))
        columns = images[at], scores[at], hits[:, size][at], ignored[:, size][at]
        return Matches(starts, *columns, counts, ranks[at], on_object[at], max_dets)

    return [of_size(size) for size in range(len(AREAS) if by_size else 1)]


def _outside(areas: np.ndarray) -> np.ndarray:
    """N x sizes: every threshold's bit where the area is not of that size."""
    return np.stack([(areas < low) | (areas > high) for low, high in AREAS], axis=1) * np.int16(EVERY_THRESHOLD)


def _assign(pairs: Pairs, cells: np.ndarray, unscored: np.ndarray, crowd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each detection in turn takes the free object that it overlaps most: a scored one, or failing that another.

    The two results, detections x sizes, tell at which thresholds it took one of the first and of the second sort.
    All sizes and thresholds are matched at once, as the bits of a word, and all cells at once, a pair of each a round.
    """
    # Pairs go by detection. Only those of a detection that has several objects need the slower sort by IoU.
    order = np.argsort(pairs.detections, kind="stable")
    torn = np.bincount(pairs.detections)[pairs.detections[order]] > 1
    some = order[torn]
    order[torn] = some[np.lexsort((-pairs.objects[some], -pairs.iou[some], pairs.detections[some]))]
    rounds = place_among_equals(cells[pairs.detections[order]])
    order = order[stable_order(rounds)]
    detections, objects, iou = (column[order] for column in pairs)
    bounds = [0, *np.cumsum(np.bincount(rounds)).tolist()]

    # A word holds 16 bits for each of the four sizes, of which the first ten are the thresholds.
    reached = ((1 << np.searchsorted(IOU_THRESHOLDS, iou, "right")) - 1) * 0x0001_0001_0001_0001
    last_resort = unscored.view(np.int64)[objects, 0]
    used_up = np.where(crowd[objects], 0, -1)  # a crowd takes any number of detections
    matched, taken = np.zeros(len(cells), np.int64), np.zeros(len(crowd), np.int64)
    stages = []
    for allowed in (reached & ~last_resort, reached & last_resort):
        before = matched.copy()
        for start, stop in pairwise(bounds):
            detection, other = detections[start:stop], objects[start:stop]
            new = allowed[start:stop] & ~(matched[detection] | taken[other])
            matched[detection] |= new
            taken[other] |= new & used_up[start:stop]
        stages.append((matched ^ before).view(np.int16).reshape(-1, len(AREAS)))
    return stages[0], stages[1]
