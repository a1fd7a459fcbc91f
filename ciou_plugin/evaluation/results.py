"""Detections for a whole data set, and COCO's results files, ours or another program's."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from hotcoco import mask as rle

from ciou_plugin.data import masks as mask_forms
from ciou_plugin.data.boxes import REMEDY, box_array, in_fractions
from ciou_plugin.data.categories import match_names
from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco
from ciou_plugin.data.formats.coco import Id
from ciou_plugin.data.records import Detections
from ciou_plugin.errors import Diverged
from ciou_plugin.evaluation.conventions import Reading, convention_that_fits, exchanged_classes, surest
from ciou_plugin.evaluation.image_names import find_by_name

RESULTS = 'COCO results (a list of objects with "image_id", "category_id", "bbox" and "score")'
ID_REMEDY = "write the annotations' category ids, not the model's labels"
BY_ID = "their image ids"


class ResultRecord(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw()
    file_name: Any = None  # Ultralytics adds it
    category_name: Any = None  # SAHI does
    class_name: Any = msgspec.field(default=None, name="class")  # `ciou detect` does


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


def no_results(dataset: Dataset) -> Results:
    return collect(dataset, [Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0))] * len(dataset.image_ids))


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
        raise Diverged("The model gave a NaN or infinite detection, so its training diverged: use other weights.")
    boxes[:, 2:] -= boxes[:, :2]
    masks = None
    if any(found.rles is not None for found in detections):
        masks = [mask_forms.as_text(mask) for found in detections for mask in found.rles or ()]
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


def read_results(
    results: Path | list[dict[str, Any]], dataset: Dataset, *, masks: bool | None = None, ours: bool = False
) -> Results:
    """Read the detections for `dataset`, from a file or from a list of its records.

    By default, masks are read if the data set's were.
    `ours` says that we wrote the file for this data set, so that there is no other convention to look for.
    """
    path = Path("the results") if isinstance(results, list) else results
    text = json.dumps(results, default=_plain_value) if isinstance(results, list) else None
    records = coco.decode(path, list[ResultRecord], RESULTS, text)
    faults = Faults(path)
    placings = _placings(records, dataset, faults, ours)
    labels = _labels(records, dataset, faults)
    scores = np.array([record.score for record in records], np.float64)
    faults.add_each(
        np.flatnonzero(~np.isfinite(scores)),
        lambda row: f"detection [{row}] has the score {scores[row]}",
        "give every detection a finite score",
    )
    no_boxes = bool(records) and not any(record.bbox for record in records)
    if masks is None:
        masks = dataset.objects.masks is not None
    has_masks = (masks or no_boxes) and (not records or any(len(record.segmentation) > 4 for record in records))

    first = next(iter(placings.values()))
    encoded = _masks(records, dataset.sizes[first], faults) if has_masks and not faults.fatal else None
    boxes = rle.to_bbox(encoded) if no_boxes and encoded else box_array([record.bbox for record in records])
    faults.add_each(
        np.flatnonzero(np.isnan(boxes[:, 0])),
        lambda row: f"detection [{row}] has " + (f"the bbox {list(box)}" if (box := records[row].bbox) else "no bbox"),
        REMEDY,
    )
    image = first if ours or faults.fatal or not records else _judge(dataset, placings, labels, boxes, scores, faults)
    if encoded and image is not first:
        encoded = _masks(records, dataset.sizes[image], faults)
    faults.report()
    keep = labels < len(dataset.classes)
    kept_masks = None if encoded is None else list(compress(encoded, keep))
    ids = dataset.image_ids, dataset.category_ids
    return Results(image[keep], labels[keep], boxes[keep], scores[keep], kept_masks, *ids, sized_by_masks=no_boxes)


def _plain_value(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays, the bytes of a run-length mask, and paths."""
    if isinstance(value, bytes):
        return value.decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _distinct(values: Sequence[Id]) -> tuple[list[Id], np.ndarray]:
    """The distinct values, and which of them each value is."""
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return list(codes), np.fromiter(map(codes.__getitem__, values), np.int64, len(values))


def _placings(records: list[ResultRecord], dataset: Dataset, faults: Faults, ours: bool) -> dict[str, np.ndarray]:
    """Each record's image, in every way that finds all the images, the likeliest first."""
    ids, codes = _distinct([record.image_id for record in records])
    ways = {BY_ID: coco.look_up(ids, {id_: at for at, id_ in enumerate(dataset.image_ids)})[codes]}
    if not ours:
        ways["their image ids, which are the files' names"] = find_by_name(dataset, ids)[codes]
        if records and all(isinstance(record.file_name, str) for record in records):
            names, codes = _distinct([record.file_name for record in records])
            by_name = find_by_name(dataset, names)[codes]
            if not np.array_equal(by_name, ways[BY_ID]):
                ways = {'their "file_name"': by_name, **ways}
    if whole := {way: image for way, image in ways.items() if (image >= 0).all()}:
        return whole
    faults.add_each(
        min((np.flatnonzero(image < 0) for image in ways.values()), key=len),
        lambda row: (
            f"detection [{row}] has the image id {records[row].image_id!r}, "
            f"which is neither an id in {dataset.path} nor the name of just one of its images"
        ),
        "score the results against the split that they were made on",
    )
    return ways


def _judge(
    dataset: Dataset,
    placings: dict[str, np.ndarray],
    labels: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    faults: Faults,
) -> np.ndarray:
    """Each record's image, once the file as a whole has been held against the ground truth."""
    way = next(iter(placings))
    rows = surest(dataset, placings[way], scores)
    readings = {
        name: Reading(dataset, image[rows], boxes[rows])
        for name, image in placings.items()
        if name == way or not np.array_equal(image, placings[way])
    }
    way = next((name for name, reading in readings.items() if reading.beats(readings[way])), way)
    if way != BY_ID:
        faults.add(f"the image ids are not those of {dataset.path}", f"detections go by {way}", fatal=False)

    given = readings.pop(way)
    negative = np.flatnonzero((boxes[:, 2] < 0) | (boxes[:, 3] < 0))
    if in_fractions(given.boxes, dataset.sizes[given.image]):
        faults.add("the boxes are in fractions of their images", REMEDY)
    elif len(negative) > max(len(boxes) / 2, 1):
        faults.add("most boxes have a negative width or height", REMEDY)
    elif convention := convention_that_fits(given, list(readings.values())):
        faults.add(f"the boxes look like {convention}", REMEDY)
    elif exchanged := exchanged_classes(given, labels[rows]):
        said, true = ([*dataset.classes, *dataset.other_categories.values()][label] for label in exchanged)
        faults.add(f"the classes are in another order, as the detections of {said!r} lie on {true!r}", ID_REMEDY)
    faults.add_each(
        negative,
        lambda row: f"detection [{row}] has the bbox {boxes[row].tolist()}, of negative size",
        "it matches no object",
        fatal=False,
    )
    return placings[way]


def _labels(records: list[ResultRecord], dataset: Dataset, faults: Faults) -> np.ndarray:
    """Each record's label. A category that is listed but is no class gets a label past the last."""
    categories = enumerate([*dataset.category_ids, *dataset.other_categories])
    labels = coco.look_up([r.category_id for r in records], {id_: at for at, id_ in categories if id_ is not None})
    if (by_name := _labels_by_name(records, dataset, labels, faults)) is not None:
        return by_name
    faults.add_each(
        np.flatnonzero(labels < 0),
        lambda row: f"detection [{row}] has the category id {records[row].category_id!r}, which {dataset.path} lacks",
        ID_REMEDY,
    )
    unscored = np.flatnonzero(labels >= len(dataset.classes))
    # Roboflow gives the id 0 to a parent of all classes, so that labels from 0 pass for ids, each one too low.
    from_zero = len(dataset.classes) - 1 not in labels and any(records[row].category_id == 0 for row in unscored)
    faults.add_each(
        unscored,
        lambda row: (
            f"detection [{row}] has the category id {records[row].category_id!r}, "
            f"which is not a scored class of {dataset.path}"
        ),
        ID_REMEDY if from_zero else "it is left out",
        fatal=from_zero,
    )
    return labels


def _labels_by_name(
    records: list[ResultRecord], dataset: Dataset, by_id: np.ndarray, faults: Faults
) -> np.ndarray | None:
    """None unless the records name their classes, and a name that the data set knows contradicts its id."""
    if not records or not all(isinstance(record.class_name or record.category_name, str) for record in records):
        return None
    names, codes = _distinct([record.class_name or record.category_name for record in records])
    labels = np.array([-1 if at is None else at for at in match_names(list(map(str, names)), dataset.classes)])[codes]
    if ((labels < 0) | (labels == by_id)).all():
        return None
    faults.add_each(
        np.flatnonzero(labels < 0),
        lambda row: f"the ids contradict the class names, and {dataset.path} lacks the class {names[codes[row]]!r}",
        "give the classes the annotations' names, and remove the detections of other classes",
    )
    faults.add(f"the category ids are not those of {dataset.path}", "detections go by their class names", fatal=False)
    return labels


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
