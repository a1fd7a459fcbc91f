"""The formats of annotations, and what each one's module provides."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from ciou_plugin.data.cache import ImageCache
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco, voc, yolo
from ciou_plugin.data.formats.folders import Splits
from ciou_plugin.data.records import Source


class Format(Protocol):
    NEEDS_IMAGES: bool  # even to score a results file
    IF_EMPTY: str  # what to do about a split with no objects

    def owns(self, path: Path) -> bool:
        """Whether a split's annotations are in this format, by their path."""

    def find_splits(self, folder: Path) -> Splits:
        """The annotations in a folder, each as one path that `read` takes. Empty if it holds none in this format."""

    def read(self, source: Source, cache: ImageCache, faults: Faults) -> tuple[coco.AnnotationFile, Path | None]:
        """The split as COCO's records, which are then checked, and the folder of its images where that is known."""


FORMATS: tuple[Format, ...] = (coco, yolo, voc)  # a folder that holds several is read as the first


def format_of(path: Path) -> Format:
    return next((each for each in FORMATS if each.owns(path)), coco)
