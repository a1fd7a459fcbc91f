"""The lines of YOLO's label files: a box, a box and further values, or a polygon."""

import math
from collections.abc import Sequence
from itertools import compress

import msgspec
import numpy as np

from ciou_plugin.data.boxes import check_format, outside, to_xywh
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco, folders
from ciou_plugin.data.formats.yolo_files import DataFile

LINE = "write `class x_centre y_centre width height`, or a class and a polygon's points, in fractions of the image"
CHOOSE = "give the data.yaml `task: segment` if these are polygons, or `kpt_shape:` or `task: detect` if not"
DECIMALS = 2  # of a pixel, as in COCO. More would only keep the error of the rounded fractions


def read_objects(
    files: Sequence[tuple[str, coco.ImageRecord]], data: DataFile, faults: Faults
) -> list[coco.AnnotationRecord]:
    """`files` holds each label file's path, and its image, whose size is known."""
    records: list[coco.AnnotationRecord] = []
    lines, longer = [], {}
    values: list[str] = []  # five for each line: the class and the box
    sides: list[float | None] = []
    for path, image in files:
        for number, line in enumerate(folders.read_text(path).splitlines(), 1):
            if words := line.split():
                if len(words) > 5:
                    longer[len(records)] = _numbers(words[1:]).clip(-9, 9)  # nothing so far out is used
                values += words[:5] if len(words) >= 5 else ["nan"] * 5
                sides += image.width, image.height
                records.append(coco.AnnotationRecord(image.id, 0, coco.Place(f"line {number} of {path}")))
                lines.append(line)
    numbers, sizes = _numbers(values).reshape(-1, 5), np.array(sides).reshape(-1, 2)
    labels, given, scales = numbers[:, 0], numbers[:, 1:], np.tile(sizes, 2)
    polygons = longer if longer and _are_polygons(longer, records, data, faults) else {}
    if data.box_format is None:
        given[list(polygons)] = 0  # these take no part in the check
        check_format(given * scales, "cxcywh", sizes, faults, "give the data.yaml a `box_format:` of {}")
    boxes = to_xywh(given, (data.box_format or "cxcywh").removesuffix("n"), sizes)
    for row, points in polygons.items():
        points = points.reshape(-1, 2) if _may_be_polygon(points) else np.full((1, 2), math.nan)
        low, high = points.min(axis=0), points.max(axis=0)
        boxes[row] = *((low + high) / 2 - (high - low) / 2), *(high - low)  # rounded as in stored fingerprints
        pixels = (points * sizes[row]).round(DECIMALS).ravel().tolist()
        records[row].segmentation = msgspec.Raw(msgspec.json.encode([pixels]))

    sound = ((boxes >= (-2, -2, 0, 0)) & (boxes <= 2)).all(axis=1) & np.isfinite(labels)  # an object may overhang
    named = np.isin(labels, list(data.names))
    faults.add_each(~sound, lambda row: f"{records[row].id} is {lines[row].strip()[:80]!r}", LINE)
    faults.add_each(
        sound & ~named,
        lambda row: f"{records[row].id} has the class {labels[row]:g}, which has no name",
        f"add it to the {len(data.names)} names, which are counted from 0",
    )
    keep = sound & named
    records, boxes = list(compress(records, keep)), (boxes * scales)[keep].round(DECIMALS)
    for record, label, *box in zip(records, labels[keep].astype(int).tolist(), *boxes.T.tolist(), strict=True):
        record.category_id, record.bbox = label + 1, tuple(box)
    return records


def _are_polygons(
    longer: dict[int, np.ndarray], records: Sequence[coco.AnnotationRecord], data: DataFile, faults: Faults
) -> bool:
    """Whether the lines that hold more than a box are polygons. `longer` has their values after the class."""

    def length(row: int) -> str:
        return f"{records[row].id} has {len(longer[row]) - 4} more than a box's four values"

    if data.kpt_shape:
        wrong = [row for row, values in longer.items() if len(values) != 4 + math.prod(data.kpt_shape)]
        faults.add_each(wrong, length, f"correct `kpt_shape:`, which makes it {math.prod(data.kpt_shape)}")
        return False
    if data.task in ("segment", "obb"):
        return True
    if data.task not in ("detect", "pose"):
        if len(set(map(len, longer.values()))) > 1:  # keypoints, scores and track ids are equally many on each line
            return True
        table = np.array(list(longer.values()))
        if outside(table[:, :4], "cxcywh", np.ones((len(table), 2))) > 0.15 * len(table):
            return True
        if table.shape[1] in (8, 9):
            gaps = table[:, 0:2] - table[:, 2:4] + table[:, 4:6] - table[:, 6:8]
            if np.median(np.abs(gaps).max(axis=1)) < 0.005:  # opposite sides are alike, as in an oriented box
                return True
        if all(map(_may_be_polygon, table)):
            faults.add_each(list(longer), length, CHOOSE)
            return False
    faults.add_each(list(longer), length, "those are left out, as keypoints, a score or a track id", fatal=False)
    return False


def _may_be_polygon(values: np.ndarray) -> bool:
    return len(values) % 2 == 0 and bool((np.abs(values - 0.5) < 1.4).all())  # a keypoint's visibility is 2


def _numbers(words: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(_number, words), np.float64, len(words))


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan
