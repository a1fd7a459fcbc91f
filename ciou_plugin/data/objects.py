"""From a file's annotations to columns of checked boxes, areas, crowd flags and masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import msgspec
import numpy as np
from hotcoco import mask as rle

from ciou_plugin.data.boxes import REMEDY, box_array, check_format, to_xywh
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats.coco import AnnotationRecord, Labels, Place
from ciou_plugin.data.masks import MaskError, parse_mask, to_rle

FLAGS: dict[object, int] = dict.fromkeys([None, "", 0, "0", "false", "False", "FALSE"], 0)
FLAGS |= dict.fromkeys([1, "1", "true", "True", "TRUE"], 1)


class _Attributes(msgspec.Struct):
    rotation: float = 0.0  # in degrees, about the box's centre


@dataclass(frozen=True, eq=False)
class Objects:
    """One row for each annotated object, in the file's order."""

    image: np.ndarray  # positions in Dataset.images
    labels: np.ndarray  # positions in Dataset.classes
    boxes: np.ndarray  # N x 4: x, y, width, height
    areas: np.ndarray
    crowd: np.ndarray
    masks: list[msgspec.Raw] | None  # each as JSON, which takes a fraction of the memory of its lists
    # A stored fingerprint does not show the corrections that later releases make. These two undo them.
    stated: np.ndarray  # N x 5: the box and area as 0.1.0 read them, with no rotation or correction
    fingerprinted: Objects | None = None  # as 0.2.0 read them, with repeats and Roboflow's corners

    def __len__(self) -> int:
        return len(self.image)

    def relabelled(self, labels: np.ndarray) -> Objects:
        earlier = self.fingerprinted and self.fingerprinted.relabelled(labels)
        return replace(self, labels=labels[self.labels], fingerprinted=earlier)


class ObjectReader:
    """Checks the annotations whose image and class are known. `sizes` holds each image's width and height, or 0."""

    def __init__(self, split: Labels, image: np.ndarray, labels: np.ndarray, sizes: np.ndarray, faults: Faults) -> None:
        file, self.shifted = split.contents, np.flatnonzero(split.shifted)
        self.records, self.image, self.labels, self.faults = file.annotations, image, labels, faults
        self.keep = (image >= 0) & (labels >= 0)
        self.sizes = np.vstack([sizes, [0, 0]])[image]  # an unknown image, at -1, has an unknown size
        given = box_array([record.bbox for record in self.records])
        if file.box_format is None:
            check_format(given, "xywh", self.sizes, faults, 'give the file a "box_format" beside "images": {}')
        self.boxes = to_xywh(given, file.box_format or "xywh", self.sizes)
        areas = np.array([record.area or 0 for record in self.records], float)
        self.areas = np.nan_to_num(areas, posinf=0).clip(0)  # 0 where none is given

    def read(self, with_masks: bool | None) -> Objects:
        """With None, an object may lack its mask, and what would stop a mask task is only noted."""
        stated = np.column_stack([self.boxes, np.where(self.areas, self.areas, np.nan)])
        self._enclose_rotated_boxes()
        self._distrust_large_areas()
        self._fill_in_from_masks()
        self._check_boxes()
        crowd = self._crowd_flags()
        masks = self._masks() if with_masks else None
        keep, repeats = self.keep, self._repeats()
        if self.records and not keep.any() and not self.faults.fatal:
            self.faults.add("every object is empty or outside its image", "export the annotations again")
        if with_masks is None and any(len(each.segmentation) > len("[[0, 0, 0, 0]]") for each in self.records):
            first = len(self.faults.found)
            masks = self._masks()
            for fault in self.faults.found[first:]:
                fault.fatal, fault.remedy = False, f"for masks only, {fault.remedy}"
        stated = np.where(np.isnan(stated), np.column_stack([self.boxes, self.areas]), stated)

        def select(rows: np.ndarray) -> Objects:
            columns = (column[rows] for column in (self.image, self.labels, self.boxes, self.areas, crowd))
            return Objects(*columns, masks and list(compress(masks, rows)), stated[rows])  # type: ignore[call-arg]

        objects = select(keep & ~repeats)
        if not repeats.any() and not len(self.shifted):
            return objects
        self.boxes[self.shifted, :2] += 1
        return replace(objects, fingerprinted=select(keep))

    def _note(self, rows: np.ndarray, problem: Callable[[int], str], remedy: str, *, fatal: bool = False) -> None:
        """`problem` gives the words that follow an annotation's name."""
        self.faults.add_each(
            rows & self.keep, lambda row: f"{name_annotation(self.records, row)} {problem(row)}", remedy, fatal=fatal
        )

    def _drop(self, rows: np.ndarray, problem: str, remedy: str, *, field: str = "bbox", fatal: bool = True) -> None:
        """`problem` may have a place for the value of the record's `field`."""

        def describe(row: int) -> str:
            return problem.format(msgspec.json.encode(getattr(self.records[row], field)).decode()[:100])

        self._note(rows, describe, remedy, fatal=fatal)
        self.keep = self.keep & ~rows

    def _enclose_rotated_boxes(self) -> None:
        """CVAT gives a rotated box as it was before the rotation, with the angle among its attributes."""
        angles = np.zeros(len(self.records))
        for row, record in enumerate(self.records):
            if record.attributes and len(record.segmentation) <= len("null"):  # a mask's box is axis-aligned already
                with suppress(msgspec.ValidationError):  # other tools' attributes
                    angles[row] = msgspec.json.decode(record.attributes, type=_Attributes, strict=False).rotation
        rows = np.isfinite(angles) & (angles != 0) & (self.boxes[:, 2:] > 0).all(axis=1)
        radians, sides = np.radians(angles[rows, None]), self.boxes[rows, 2:]
        self.areas[rows] = sides.prod(axis=1)
        enclosing = (sides * np.abs(np.cos(radians)) + sides[:, ::-1] * np.abs(np.sin(radians))).round(6)
        self.boxes[rows] = np.hstack([self.boxes[rows, :2] + (sides - enclosing) / 2, enclosing])
        self._note(rows, lambda row: f"is rotated by {angles[row]:g} degrees", "the axis-aligned box around it is used")

    def _distrust_large_areas(self) -> None:
        """Some converters write the image's area. A mask in whole pixels may be a little larger than its box."""
        width, height = self.boxes[:, 2:].T
        rows = (width > 0) & (height > 0) & (self.areas > 2 * (width + 1) * (height + 1))
        remedy = "that of its mask or box is used"
        self._note(rows, lambda row: f"has the area {self.areas[row]:g}, far above its box's", remedy)
        self.areas[rows] = 0

    def _fill_in_from_masks(self) -> None:
        """COCO's area is the mask's, and the box's only where there is no mask."""
        for row in np.flatnonzero(self.keep & ((self.areas == 0) | np.isnan(self.boxes[:, 0]))).tolist():
            record = self.records[row]
            if not record.segmentation:
                continue
            size = self.sizes[row].tolist()
            with suppress(MaskError):  # of no account in a box task, and reported in a mask task
                if mask := parse_mask(record.segmentation, *size):
                    encoded = to_rle(mask, *size)
                    self.areas[row] = self.areas[row] or rle.area(encoded)
                    if not record.bbox:
                        self.boxes[row] = rle.to_bbox(encoded)
        self.areas = np.where(self.areas > 0, self.areas, self.boxes[:, 2] * self.boxes[:, 3])

    def _check_boxes(self) -> None:
        corner, extent = self.boxes[:, :2], self.boxes[:, 2:]
        self._drop(np.isnan(corner[:, 0]), "has the bbox {}", REMEDY)
        self._drop((extent < 0).any(axis=1), "has the box {}, of negative size", REMEDY)
        self._drop((extent == 0).any(axis=1), "has the empty box {}", "it is left out", fatal=False)
        outside = self.keep & ((self.sizes > 0) & ((corner >= self.sizes) | (corner + extent <= 0))).any(axis=1)
        common = bool(outside.sum() > max(1, 0.05 * self.keep.sum()))  # then the cause is no slip of the mouse
        remedy = "correct the boxes, or the images' width and height" if common else "it is left out"
        self._drop(outside, "has the box {}, wholly outside its image", remedy, fatal=common)

    def _repeats(self) -> np.ndarray:
        """Ultralytics drops a repeated line. pycocotools counts a repeated annotation, so in COCO files we do too."""
        rows = np.flatnonzero(self.keep)
        sums = (self.image * 1e5 + self.boxes.sum(axis=1))[rows]  # only rows that share one can be alike
        _, which, counts = np.unique(sums, return_inverse=True, return_counts=True)
        first: dict[tuple, int] = {}
        repeats = np.zeros(len(self.keep), bool)
        for row in rows[counts[which] > 1].tolist():
            key = self.image[row], self.labels[row], *self.boxes[row], bytes(self.records[row].segmentation)
            repeats[row] = first.setdefault(key, row) != row
        in_coco = repeats.any() and not isinstance(self.records[0].id, Place)
        remedy = "both count, as in pycocotools, so remove one" if in_coco else "it is left out"
        self._note(repeats, lambda _: "repeats an object", remedy)
        return repeats & (not in_coco)

    def _crowd_flags(self) -> np.ndarray:
        flags = np.array([FLAGS.get(record.iscrowd, -1) for record in self.records], np.int8)
        self._drop(flags < 0, 'has "iscrowd": {}', "write 0 or 1", field="iscrowd")
        ignored = np.array([FLAGS.get(record.ignore, 1) for record in self.records], bool)
        remedy = 'it counts like any other, as in COCO\'s own scoring, unless you set "iscrowd" to 1'
        self._note(ignored & (flags == 0), lambda _: 'is marked "ignore"', remedy)
        crowds, objects = flags[self.keep].sum(), self.keep.sum()
        if crowds > 0.1 * objects:  # COCO has 1%. CVAT marks every painted mask so.
            some = f"{crowds:,} of {objects:,} objects are marked as crowds or as difficult"
            self.faults.add(
                "every object is marked as a crowd or as difficult" if crowds == objects else some,
                'those are neither learnt nor scored, so set "iscrowd" or <difficult> to 0 for ordinary objects',
                fatal=bool(crowds == objects),
            )
        return flags == 1

    def _masks(self) -> list[msgspec.Raw]:
        masks = [msgspec.Raw()] * len(self.records)
        missing, empty = np.zeros((2, len(masks)), bool)
        widths, heights = self.sizes.T.tolist()
        for row in np.flatnonzero(self.keep).tolist():
            try:
                mask = parse_mask(self.records[row].segmentation, widths[row], heights[row])
            except MaskError as error:
                self.faults.add(f"{name_annotation(self.records, row)} {error}", "correct it or export the masks again")
                continue
            if mask:
                masks[row] = msgspec.Raw(msgspec.json.encode(mask))
            else:
                (missing if mask is None else empty)[row] = True
        self._drop(missing, "has no segmentation", "give every object a mask, or train and score boxes only")
        self._drop(empty, "has no polygon of three points", "it is left out", fatal=False)
        return masks


def name_annotation(records: Sequence[AnnotationRecord], row: int) -> str:
    """Ids may be missing or repeated, so the place in the list is given too."""
    if isinstance(identifier := records[row].id, Place):
        return identifier
    return f"annotations[{row}]" if identifier is None else f"annotation {identifier!r} (annotations[{row}])"
