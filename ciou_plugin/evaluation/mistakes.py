"""What a detector gets wrong: on which images, between which classes, and by type of error."""

import hotcoco
import msgspec
import numpy as np

from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.matches import SHARE_OF_THRESHOLDS, Matches
from ciou_plugin.evaluation.overlaps import box_pairs
from ciou_plugin.evaluation.results import Results

ERROR_TYPES = {
    "Cls": "Class",
    "Loc": "Location",
    "Both": "Both",
    "Dupe": "Duplicate",
    "Bkg": "Background",
    "Miss": "Missed",
}
MOST_PAIRS = 250_000_000  # hotcoco holds 8 bytes for each pair of a detection and an object in one image


def mistakes_per_image(matches: Matches, cut: float) -> np.ndarray:
    """False detections plus missed objects, averaged over the IoU thresholds."""
    objects = matches.objects.sum(axis=0)
    # A false detection adds a mistake, an ignored one adds none, and a true one takes a miss away.
    added = 1 - SHARE_OF_THRESHOLDS[matches.ignored] - 2 * SHARE_OF_THRESHOLDS[matches.hits]
    return objects + np.bincount(matches.images, added * (matches.scores >= cut), len(objects))


def confusion_matrix(results: Results, cut: float) -> np.ndarray:
    """True classes x detected classes, of boxes at IoU 0.5. The last row is no object, and the last column a miss.

    Detections first take objects of their own class, best first, as they do for AP. Those on a crowd do not count.
    """
    objects, none = results.dataset.objects, len(results.dataset.classes)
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


def error_types(results: Results, iou_type: IouType) -> dict[str, float] | None:
    """TIDE's six types, from hotcoco: the AP at IoU 0.5 that a run would gain if each were fixed.

    None where there is no detection, or there are too many pairs.
    """
    dataset, max_dets = results.dataset, results.dataset.max_dets
    objects, with_masks, count = dataset.objects, iou_type == "segm", len(dataset.image_ids)
    pairs = np.bincount(results.image, minlength=count) @ np.bincount(objects.image, minlength=count)
    if not results or pairs > MOST_PAIRS:
        return None
    images = [{"id": id_, "width": w, "height": h} for id_, (w, h) in enumerate(dataset.sizes.tolist(), 1)]
    if lvis := dataset.federated:
        for key, cases in (("neg_category_ids", lvis.negative), ("not_exhaustive_category_ids", lvis.not_exhaustive)):
            for image, label in cases.tolist():
                images[image].setdefault(key, []).append(label + 1)
    truth = hotcoco.COCO.from_arrays(
        images,
        [{"id": id_, "name": name} for id_, name in enumerate(dataset.classes, 1)],
        objects.image + 1,
        objects.labels + 1,
        objects.boxes,
        area=objects.areas,
        iscrowd=objects.crowd,
        segmentation=[msgspec.json.decode(mask) for mask in objects.masks or ()] if with_masks else None,
    )
    rows = np.column_stack([results.image + 1, results.boxes, results.scores, results.labels + 1])
    found = truth.load_res(rows, segmentation=list(results.masks) if with_masks and results.masks else None)
    scorer = hotcoco.COCOeval(truth, found.cap_detections_per_image(max_dets) if lvis else found, iou_type, bool(lvis))
    params = scorer.params
    params.area_rng, params.area_rng_lbl = params.area_rng[:1], ["all"]
    params.iou_thrs, params.max_dets = [0.5], [max_dets]
    scorer.evaluate()
    gains = scorer.tide_errors()["delta_ap"]
    return {name: gains[name] for name in ERROR_TYPES}
