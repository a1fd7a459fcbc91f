"""The plain values that pass between data sets, hosts and commands."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

IouType = Literal["bbox", "segm"]
PixelRange = tuple[float, float]  # the values that become black and white, in an image of over 8 bits


class Source(NamedTuple):
    """Where one split lies: its annotations, in any format, and the folder of its images if that is known."""

    annotations: Path
    images: Path | None = None
    guessed: bool = False  # found in a folder, not named by a flag or a config
    group_pattern: str | None = None  # these two are as in DataSpec
    max_dets: int | None = None


class Storage(NamedTuple):
    """How an image file holds its pixels."""

    format: str = "JPEG"
    bits: int = 8  # for each value
    bands: int = 3
    orientation: int = 1  # EXIF's, from 1 to 8
    plain: bool = True  # both hosts' own loaders give the pixels of `read_pixels`
    stack: bool = False  # it has further pages, which are not read

    def __str__(self) -> str:
        turned = f" and the EXIF orientation {self.orientation}" * (self.orientation > 1)
        return f"a {self.format} with {self.bands} band{'s' * (self.bands > 1)} of {self.bits} bits{turned}"


@dataclass
class Unreadable(Exception):
    """Why an image file gives no pixels, in words that follow its name, and what to do about it."""

    cause: str
    remedy: str


class Image(NamedTuple):
    """An image file, with the size in which its boxes are given."""

    path: Path
    width: int
    height: int
    storage: Storage = Storage()
    extremes: PixelRange | None = None  # its own least and greatest value, if it has over 8 bits
    pixel_range: PixelRange | None = None  # that of its data set


class Detections(NamedTuple):
    """What a detector found in one image, in that image's pixels."""

    boxes: np.ndarray  # N x 4: x1, y1, x2, y2
    scores: np.ndarray
    labels: np.ndarray  # positions in a list of class names
    rles: list[dict[str, Any]] | None = None  # the masks as COCO's run-length encodings, which take little memory
    classes: tuple[str, ...] | None = None  # that list, in what `Detector.predict` returns

    @property
    def masks(self) -> np.ndarray | None:
        """N x H x W booleans, decoded at each use. None for a model that predicts no masks."""
        from hotcoco.mask import decode

        if self.rles is None:
            return None
        return np.stack([decode(each) for each in self.rles]).view(bool) if self.rles else np.zeros((0, 0, 0), bool)

    def select(self, wanted: np.ndarray) -> Detections:
        """The rows where `wanted` is true."""
        rles = None if self.rles is None else list(compress(self.rles, wanted))
        return Detections(self.boxes[wanted], self.scores[wanted], self.labels[wanted], rles, self.classes)
