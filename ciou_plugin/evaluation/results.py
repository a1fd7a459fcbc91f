"""Detections for a whole data set, and COCO's results files, ours or another program's."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from hotcoco import mask as rle

from ciou_plugin.data.boxes import BOX_FORMATS, REMEDY, box_array, check_format, to_xywh
from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco
from ciou_plugin.data.masks import MaskError, Rle, as_text, parse_mask, to_rle
from ciou_plugin.data.records import Detections
from ciou_plugin.errors import Diverged, UserError
from ciou_plugin.evaluation.conventions import find_by_name, find_classes, find_images
from ciou_plugin.evaluation.overlaps import box_pairs, cells_of, place_among_equals

RESULTS = 'COCO results (a list of objects with "image_id", "category_id", "bbox" and "score")'
SAMPLE = 1000  # of the surest detections, which show whether a file is likely to be misread


class ResultRecord(msgspec.Struct, gc=False):
    image_id: coco.Id
    category_id: coco.Id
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
    masks: list[Rle] | None
    dataset: Dataset
    sized_by_masks: bool = False  # the file had no boxes, so these are the masks' outlines

    def __len__(self) -> int:
        return len(self.scores)


def collect(dataset: Dataset, detections: Sequence[Detections]) -> Results:
    """Join the detections of each image, given in the data set's order, with labels that index its classes."""
    image = np.repeat(np.arange(len(detections)), [len(found.scores) for found in detections])
    boxes = np.concatenate([np.reshape(found.boxes, (-1, 4)) for found in detections], dtype=np.float64)
    scores = np.concatenate([found.scores for found in detections], dtype=np.float64)
    labels = np.concatenate([found.labels for found in detections]).astype(np.int64)
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise Diverged("The model gave a NaN or infinite detection, so its training diverged: use other weights.")
    boxes[:, 2:] -= boxes[:, :2]
    masks = None
    if any(found.rles is not None for found in detections):
        masks = [as_text(mask) for found in detections for mask in found.rles or ()]
    return Results(image, labels, boxes, scores, masks, dataset)


def write_results(results: Results, path: Path) -> None:
    """Detections of a class that the annotation file does not list have no id, and are neither scored nor saved."""
    dataset = results.dataset
    columns = [column.tolist() for column in (results.image, results.labels, results.boxes, results.scores)]
    rows = [
        {"image_id": dataset.image_ids[image], "category_id": dataset.category_ids[label], "bbox": box, "score": score}
        for image, label, box, score in zip(*columns, strict=True)
    ]
    for row, mask in zip(rows, results.masks or (), strict=False):
        row["segmentation"] = mask
    if any(found not in (-1, at) for at, found in enumerate(find_by_name(dataset, dataset.image_ids))):
        for row, image in zip(rows, columns[0], strict=True):  # the ids alone could pass for files' names
            row["file_name"] = dataset.names[image]
    coco.write(path, [row for row in rows if row["category_id"] is not None])


def read_results(
    results: Path | list[dict[str, Any]],
    dataset: Dataset,
    *,
    masks: bool | None = None,
    ours: bool = False,
    box_format: str | None = None,
    image_ids: str | None = None,
    category_ids: str | None = None,
) -> Results:
    """Read the detections for `dataset`, from a file or from a list of its records.

    By default, masks are read if the data set's were. The last three say how another program wrote its boxes
    and ids, as in `ciou eval --help`. `ours` says that we wrote the file for this data set.
    """
    if ours:
        box_format, image_ids, category_ids = "xywh", "ids", "ids"
    if isinstance(results, list):
        path, text = Path("the results"), json.dumps(results, default=_plain_value)
    elif results.is_dir():
        raise UserError(f"{results} is a folder: give one JSON file of {RESULTS}, as Ultralytics' save_json writes.")
    else:
        path, text = results, None
    records, faults = coco.decode(path, list[ResultRecord], RESULTS, text), Faults(path)
    files = _if_all_text([record.file_name for record in records])
    names = _if_all_text([record.class_name or record.category_name for record in records])
    image = find_images(dataset, [record.image_id for record in records], files, image_ids, faults)
    labels = find_classes(dataset, [record.category_id for record in records], names, category_ids, faults)
    scores = np.array([record.score for record in records], np.float64)
    for row in np.flatnonzero(~np.isfinite(scores)):
        faults.add(f"detection [{row}] has the score {scores[row]}", "give every detection a finite score")
    no_boxes = bool(records) and not any(record.bbox for record in records)
    if masks is None:
        masks = dataset.objects.masks is not None
    has_masks = (masks or no_boxes) and (not records or any(len(record.segmentation) > 4 for record in records))

    sizes = dataset.sizes[image]
    encoded = _masks(records, sizes, faults) if has_masks and not faults.fatal else None
    given = rle.to_bbox(encoded) if no_boxes and encoded else box_array([record.bbox for record in records])
    faults.add_each(
        np.isnan(given[:, 0]),
        lambda row: f"detection [{row}] has " + (f"the bbox {list(box)}" if (box := records[row].bbox) else "no bbox"),
        REMEDY,
    )
    box_format = "xywh" if no_boxes else box_format
    if box_format is None:
        check_format(given, "xywh", sizes, faults, "set `box_format` to {}")
    boxes = to_xywh(given, box_format or "xywh", sizes)
    negative = np.flatnonzero((boxes[:, 2:] < 0).any(axis=1))
    common = len(negative) > max(len(boxes) / 2, 1)
    faults.add_each(
        negative,
        lambda row: f"detection [{row}] has the bbox {given[row].tolist()}, of negative size",
        "correct the boxes, or `box_format`" if common else "it matches no object",
        fatal=common,
    )
    keep = labels >= 0
    kept_masks = None if encoded is None else list(compress(encoded, keep))
    found = Results(image[keep], labels[keep], boxes[keep], scores[keep], kept_masks, dataset, no_boxes)
    if not ours and not faults.fatal:
        _note_if_unlikely(found, () if box_format else BOX_FORMATS, faults)
    faults.report()
    return found


def _note_if_unlikely(results: Results, formats: Iterable[str], faults: Faults) -> None:
    """Of the surest detections, as many in each image as it has objects, hardly any lie on an object."""
    dataset, objects = results.dataset, results.dataset.objects
    best = np.argsort(-results.scores, kind="stable")[: 100 * SAMPLE]
    best = best[np.argsort(results.image[best], kind="stable")]
    counts = np.bincount(objects.image, minlength=len(dataset.image_ids))
    rows = best[place_among_equals(results.image[best]) < counts[results.image[best]]][:SAMPLE]
    image = results.image[rows]
    cells = cells_of(dataset, image, results.labels[rows])
    truth = cells_of(dataset, objects.image, objects.labels), objects.boxes, objects.crowd

    def hits(box_format: str) -> int:
        boxes = to_xywh(results.boxes[rows], box_format, dataset.sizes[image])
        return len(np.unique(box_pairs(cells, boxes, *truth).detections))

    found = hits("xywh")
    said = f"only {found} of the {len(rows):,} surest detections lie on an object of their class"
    if better := [form for form in formats if hits(form) > 1.5 * found + 2]:
        faults.add(said, f"more would with `box_format` set to {max(better, key=hits)}", fatal=False)
    elif 20 * found < len(rows) > 1:
        remedy = "check that the boxes are in the images' own pixels, and `box_format`, `image_ids` and `category_ids`"
        faults.add(said, remedy, fatal=False)


def _if_all_text(values: list[Any]) -> list[str]:
    return values if all(isinstance(value, str) for value in values) else []


def _plain_value(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays, the bytes of a run-length mask, and paths."""
    if isinstance(value, bytes):
        return value.decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _masks(records: list[ResultRecord], sizes: np.ndarray, faults: Faults) -> list[Rle]:
    masks, remedy = [], "give every detection a mask of its image's size"
    for row, (record, size) in enumerate(zip(records, sizes.tolist(), strict=True)):
        try:
            if mask := parse_mask(record.segmentation, *size):
                masks.append(to_rle(mask, *size))
            else:
                faults.add(f"detection [{row}] has no segmentation", remedy)
        except MaskError as error:
            faults.add(f"detection [{row}] {error}", remedy)
    return masks
