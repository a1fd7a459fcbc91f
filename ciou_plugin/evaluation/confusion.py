"""Which class each object is detected as."""

from __future__ import annotations

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.evaluation.overlaps import box_pairs
from ciou_plugin.evaluation.results import Results


def confusion_matrix(dataset: Dataset, results: Results, cut: float) -> np.ndarray:
    """True classes x detected classes, of boxes at IoU 0.5. The last row is no object, and the last column a miss.

    Detections first take objects of their own class, best first, as they do for AP. Those on a crowd do not count.
    """
    objects, none = dataset.objects, len(dataset.classes)
    rows = np.flatnonzero(results.scores >= cut)
    pairs = box_pairs(results.image[rows], results.boxes[rows], objects.image, objects.boxes, objects.crowd)
    labels, scores = results.labels[rows], results.scores[rows]
    mistaken, on_crowd = labels[pairs.detections] != objects.labels[pairs.objects], objects.crowd[pairs.objects]
    order = np.lexsort((-pairs.iou, on_crowd, -scores[pairs.detections], mistaken))

    is_free, detected_as = np.ones(len(rows), bool), np.full(len(objects.labels), none)
    for pair in order[~(mistaken & on_crowd)[order]]:
        detection, other = pairs.detections[pair], pairs.objects[pair]
        if is_free[detection] and (on_crowd[pair] or detected_as[other] == none):
            is_free[detection], detected_as[other] = False, labels[detection]
    counts = np.zeros((none + 1, none + 1), int)
    np.add.at(counts, (objects.labels[~objects.crowd], detected_as[~objects.crowd]), 1)
    np.add.at(counts[none], labels[is_free], 1)
    return counts
