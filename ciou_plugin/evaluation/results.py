"""Detections for a whole data set, and COCO's results files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as rle

from ciou_plugin.data import masks as mask_forms
from ciou_plugin.data.boxes import REMEDY, box_array, other_convention
from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco
from ciou_plugin.data.formats.coco import Id, ResultRecord
from ciou_plugin.data.records import Detections
from ciou_plugin.errors import UserError

RESULTS = 'COCO results (a list of objects with "image_id", "category_id", "bbox" and "score")'


@dataclass(frozen=True, eq=False)
class Results:
    """One row for each detection."""

    image: np.ndarray  # positions in Dataset.images
    labels: np.ndarray  # positions in Dataset.classes
    boxes: np.ndarray  # N x 4: x, y, width, height
    scores: np.ndarray
    masks: list[mask_forms.Rle] | None
    image_ids: tuple[Id, ...]  # the data set's, so that saved results keep the user's own
    category_ids: tuple[Id | None, ...]
    sized_by_masks: bool = False  # the file had no boxes, so these are the masks' outlines

    def __len__(self) -> int:
        return len(self.scores)


def collect(dataset: Dataset, detections: Sequence[Detections]) -> Results:
    """Join the detections of each image, given in the data set's order, with labels that index its classes."""
    if len(detections) != len(dataset.image_ids):
        raise ValueError(f"expected detections for {len(dataset.image_ids)} images, got {len(detections)}")
    image = np.repeat(np.arange(len(detections)), [len(found.scores) for found in detections])
    boxes = np.concatenate([np.reshape(found.boxes, (-1, 4)) for found in detections], dtype=np.float64)
    scores = np.concatenate([found.scores for found in detections], dtype=np.float64)
    labels = np.concatenate([found.labels for found in detections]).astype(np.int64)
    if len(labels) and not 0 <= labels.min() <= labels.max() < len(dataset.classes):
        raise ValueError(f"labels must index the data set's {len(dataset.classes)} classes")
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise UserError("The model gave a NaN or infinite detection, so its training diverged: use other weights.")
    boxes[:, 2:] -= boxes[:, :2]
    masks = None
    if any(found.masks is not None for found in detections):
        masks = [mask_forms.as_text(mask) for found in detections for mask in found.masks or ()]
    return Results(image, labels, boxes, scores, masks, dataset.image_ids, dataset.category_ids)


def write_results(results: Results, path: Path) -> None:
    """Detections of a class that the annotation file does not list have no id, and are neither scored nor saved."""
    columns = [column.tolist() for column in (results.image, results.labels, results.boxes, results.scores)]
    rows: list[dict[str, Any]] = [
        {"image_id": results.image_ids[image], "category_id": results.category_ids[label], "bbox": box, "score": score}
        for image, label, box, score in zip(*columns, strict=True)
    ]
    for row, mask in zip(rows, results.masks or (), strict=False):
        row["segmentation"] = mask
    coco.write(path, [row for row in rows if row["category_id"] is not None])


def read_results(path: Path, dataset: Dataset, *, masks: bool | None = None) -> Results:
    """Read a COCO results file for `dataset`. By default, masks are read if the data set's were."""
    records = coco.decode(path, list[ResultRecord], RESULTS)
    faults = Faults(path)
    image, labels = _positions(records, dataset, faults)
    scores = np.array([record.score for record in records], np.float64)
    boxes = box_array([record.bbox for record in records])
    no_boxes = bool(records) and not any(record.bbox for record in records)
    if masks is None:
        masks = dataset.objects.masks is not None
    has_masks = (masks or no_boxes) and (not records or any(len(record.segmentation) > 4 for record in records))

    encoded = _masks(records, dataset.sizes[image], faults) if has_masks and not faults.fatal else None
    if no_boxes and encoded and not faults.fatal:
        boxes = rle.to_bbox(encoded)
    faults.add_each(
        np.flatnonzero(np.isnan(boxes[:, 0])),
        lambda row: f"detection [{row}] has " + (f"the bbox {list(box)}" if (box := records[row].bbox) else "no bbox"),
        REMEDY,
    )
    if not faults.fatal and (convention := other_convention(boxes, dataset.sizes[image])):
        faults.add(convention, REMEDY)
    faults.add_each(
        np.flatnonzero(~np.isfinite(scores)),
        lambda row: f"detection [{row}] has the score {scores[row]}",
        "give every detection a finite score",
    )
    faults.report()
    keep = labels < len(dataset.classes)
    kept_masks = None if encoded is None else list(compress(encoded, keep))
    ids = dataset.image_ids, dataset.category_ids
    return Results(image[keep], labels[keep], boxes[keep], scores[keep], kept_masks, *ids, sized_by_masks=no_boxes)


def _positions(records: list[ResultRecord], dataset: Dataset, faults: Faults) -> tuple[np.ndarray, np.ndarray]:
    """Each record's image and label. A category that is listed but is no class gets a label past the last."""
    image = coco.look_up([r.image_id for r in records], {id_: at for at, id_ in enumerate(dataset.image_ids)})
    faults.add_each(
        np.flatnonzero(image < 0),
        lambda row: f"detection [{row}] has the image id {records[row].image_id!r}, which {dataset.path} lacks",
        "score the results against the split that they were made on",
    )
    categories = enumerate([*dataset.category_ids, *dataset.other_categories])
    labels = coco.look_up([r.category_id for r in records], {id_: at for at, id_ in categories if id_ is not None})
    faults.add_each(
        np.flatnonzero(labels < 0),
        lambda row: f"detection [{row}] has the category id {records[row].category_id!r}, which {dataset.path} lacks",
        "write that file's category ids, not the model's labels",
    )
    faults.add_each(
        np.flatnonzero(labels >= len(dataset.classes)),
        lambda row: f"detection [{row}] has the category id {records[row].category_id!r}, which is not a scored class",
        "it is left out",
        fatal=False,
    )
    return image, labels


def _masks(records: list[ResultRecord], sizes: np.ndarray, faults: Faults) -> list[mask_forms.Rle]:
    masks, broken = [], []
    for row, (record, size) in enumerate(zip(records, sizes.tolist(), strict=True)):
        try:
            if mask := mask_forms.parse(record.segmentation, *size):
                masks.append(mask_forms.to_rle(mask, *size))
            else:
                broken.append(f"detection [{row}] has no segmentation")
        except mask_forms.MaskError as error:
            broken.append(f"detection [{row}] {error}")
    faults.add_each(broken, str, "give every detection a mask of its image's size")
    return masks
