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

    def find_splits(self, folder: Path) -> Splits:
        """The annotations in a folder, each as one path that `read` takes. Empty if it holds none in this format."""

    def read(self, source: Source, cache: ImageCache, faults: Faults) -> coco.Labels:
        """The split as COCO's records, which are then checked."""


FORMATS: tuple[Format, ...] = (coco, yolo, voc)  # a folder that holds several is read as the first


def format_of(path: Path) -> Format:
    return voc if voc.owns(path) else yolo if yolo.owns(path) else coco
