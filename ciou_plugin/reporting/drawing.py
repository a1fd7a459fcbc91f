"""Drawing detections on images."""

import functools
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from hotcoco import mask as rle
from PIL import Image as Pillow
from PIL import ImageDraw, ImageEnhance, ImageFont, ImageOps

from ciou_plugin.data.pixels import read_pixels
from ciou_plugin.data.records import Detections, Image
from ciou_plugin.reporting.tables import one_line

Picture = Pillow.Image
COLOURS = ("#FFD21F", "#22D3EE", "#FF6FB5", "#7CFF6B", "#FF9F43", "#B79CFF", "#FF6B6B", "#6BB6FF", "#C8F7C5", "#F5DEB3")
SMALLEST_SIDE, LARGEST_SIDE = 512, 1600
DIMMED = 0.6  # so that white boxes show on a pale image
MASK_OPACITY = 90  # of 255


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")), size)


def colour(label: int) -> str:
    return COLOURS[label % len(COLOURS)]


def draw(
    image: Image | np.ndarray,
    detections: Detections,
    classes: Sequence[str] | None,
    *,
    truth: np.ndarray | None = None,
    side: int | None = None,
) -> Picture:
    """The image with every detection, in its class's colour, over the `truth` boxes in white.

    With `classes`, each box has a caption. `side` is the picture's longer side. By default a small image is
    enlarged, so that captions fit, and a huge one reduced.
    """
    whole = Pillow.fromarray(read_pixels(image.path, image.pixel_range) if isinstance(image, Image) else image)
    side = side or min(max(*whole.size, SMALLEST_SIDE), LARGEST_SIDE)
    width, height = (max(round(each * side / max(whole.size)), 1) for each in whole.size)
    picture = whole.resize((width, height))
    if truth is not None:
        picture = ImageEnhance.Brightness(picture).enhance(DIMMED)
    scale = np.tile(np.divide(picture.size, whole.size), 2)
    pen, font = ImageDraw.Draw(picture), _font(max(side // 60, 11))
    stroke = max(side // 400, 2 if truth is None else 3)
    rows = np.argsort(detections.scores, kind="stable")  # the surest lie on top
    colours = [colour(label) for label in detections.labels]

    def corners(box: np.ndarray) -> list[float]:
        return np.sort((box * scale).reshape(2, 2), axis=0).ravel().tolist()

    for row, mask in enumerate(detections.rles or ()):
        pixels = Pillow.fromarray(np.ascontiguousarray(rle.decode(mask)) * np.uint8(MASK_OPACITY))
        picture.paste(colours[row], mask=pixels.resize(picture.size, Pillow.Resampling.BILINEAR))
    for box in () if truth is None else truth:
        pen.rectangle(corners(box), outline="white", width=stroke - 1)
    for row in rows:
        pen.rectangle(corners(detections.boxes[row]), outline=colours[row], width=stroke)
    if classes is None:
        return picture
    for row in rows:
        text = f"{one_line(classes[detections.labels[row]])} {detections.scores[row]:.2f}"
        left, top = corners(detections.boxes[row])[:2]
        length, band = font.getlength(text) + 4, font.size + 3
        left, top = max(min(left, width - length), 0), max(top - band, 0)
        pen.rectangle((left, top, left + length, top + band), fill=colours[row])
        pen.text((left + 2, top), text, fill="black", font=font)
    return picture


def side_by_side(panels: dict[str, Picture]) -> Picture:
    """Pictures of one size in a row, each under its title."""
    framed = []
    for title, picture in panels.items():
        size = max(picture.width // 32, 12)
        picture = ImageOps.expand(picture, (4, 2 * size, 4, 0), "white")
        ImageDraw.Draw(picture).text((picture.width / 2, size), title, "black", _font(size), anchor="mm")
        framed.append(np.asarray(picture))
    return Pillow.fromarray(np.hstack(framed))
