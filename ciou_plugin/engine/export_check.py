"""Whether an exported model finds what its host finds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from hotcoco import mask as rle

from ciou_plugin.data.images import read_image
from ciou_plugin.data.pixels import read_pixels
from ciou_plugin.data.records import Detections, Image
from ciou_plugin.data.shapes import generate
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.predictor import Predictor
from ciou_plugin.progress import track

WHOLE_IMAGES = 3
# The user's images may all have one size. These parts of them, in fractions of the sides, then get these sizes.
PARTS = (((0.2, 0.0, 0.8, 1.0), (301, 467)), ((0.0, 0.2, 1.0, 0.8), (1103, 517)))
# Some builds of OpenCV and Pillow resize a grey level otherwise. That alone moves scores by several percent, and tips
# boxes at a threshold: of YOLOX-nano's detections, 92% then stay alike, and 25% do under another NMS.
TOLERANCE = 0.1  # of a score and of a mask's area. A corner may move a tenth of that of the box's longer side
LEAST_SHARE, LEAST_SHARE_OF_IMAGE, SPARE_BOXES = 0.85, 0.7, 2


class Agreement(NamedTuple):
    images: int
    boxes: int  # for each image the longer of the two lists, summed
    alike: int
    score_threshold: float | None


def check_images(own: Sequence[Image], scratch: Path) -> list[Image]:
    """A few of the user's images, or generated ones, and parts of them in other shapes."""
    if not len(own):
        generate(scratch, train=0, val=WHOLE_IMAGES, size=256)
        own = [_with_grain(path) for path in sorted((scratch / "images").iterdir())]
    whole = [own[row] for row in np.unique(np.linspace(0, len(own) - 1, WHOLE_IMAGES).astype(int))]
    parts = []
    for number, (image, (part, size)) in enumerate(zip((whole[0], whole[-1]), PARTS, strict=True)):
        picture, path = PIL.Image.fromarray(read_pixels(image.path)), scratch / f"part_{number}.png"
        picture.resize(size, box=tuple(np.multiply(part, picture.size * 2))).save(path, compress_level=1)
        parts.append(read_image(path))
    return whole + parts


def _with_grain(path: Path) -> Image:
    """On a flat colour, neighbouring boxes would tie."""
    pixels = read_pixels(path)
    grain = np.random.default_rng(0).integers(-8, 9, pixels.shape)
    PIL.Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(path, compress_level=1)
    return read_image(path)


def compare(host: Predictor, exported: Predictor, images: Sequence[Image], threshold: float | None) -> Agreement:
    """Raises UserError where the two disagree."""
    boxes = alike = 0
    results = zip(images, host.predict(images), exported.predict(images), strict=True)
    for image, right, found in track(results, len(images), "Checking"):
        count, same = max(len(right.scores), len(found.scores)), count_alike(right, found)
        if same + SPARE_BOXES < LEAST_SHARE_OF_IMAGE * count:
            raise _disagreement(same, count, f"an image of {image.width} x {image.height}")
        boxes, alike = boxes + count, alike + same
    if alike < LEAST_SHARE * boxes:
        raise _disagreement(alike, boxes, f"{len(images)} images")
    return Agreement(len(images), boxes, alike, threshold)


def _disagreement(alike: int, boxes: int, place: str) -> UserError:
    return UserError(
        f"No file was written, as only {alike} of {boxes} detections in {place} were the same in ONNX Runtime and in "
        "the host: if a layer depends on the image's size, resize or pad to one size in the test pipeline, and if "
        "the scores all but tie, give a trained checkpoint and images with objects."
    )


def count_alike(right: Detections, found: Detections, tolerance: float = TOLERANCE) -> int:
    """How many detections have a partner of their own, with the same label, score, box and mask."""
    free = np.ones(len(found.scores), bool)
    for row, (box, score, label) in enumerate(zip(*right[:3], strict=True)):
        rows = np.flatnonzero(free & (found.labels == label) & (abs(found.scores - score) <= tolerance * score))
        sides, errors = box[2:] - box[:2], abs(found.boxes[rows] - box).max(1)
        if not len(rows) or not errors.min() <= tolerance * (0.1 * sides.max() + 2.5):
            continue
        partner = rows[errors.argmin()]
        if right.rles is None or sides.min() <= 0:  # a mask in an empty box has no meaning
            free[partner] = False
        elif found.rles is not None:
            free[partner] = not _same_mask(right.rles[row], found.rles[partner], tolerance)
    return int((~free).sum())


def _same_mask(first: dict[str, Any], second: dict[str, Any], tolerance: float) -> bool:
    if list(first["size"]) != list(second["size"]):
        return False
    union, shared = (int(rle.area(rle.merge([first, second], intersect))) for intersect in (False, True))
    return union - shared <= 2 + tolerance * union
