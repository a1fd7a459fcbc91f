"""Instance masks: COCO's polygons and run-length encodings, checked and brought to the forms that every tool reads."""

import math
from typing import Any

import msgspec
import numpy as np
from hotcoco import mask as rle

from ciou_plugin.data.formats.coco import MAX_IMAGE_SIDE

Rle = dict[str, Any]  # {"size": [height, width], "counts": text}
Mask = list[list[float]] | Rle


class _Encoded(msgspec.Struct):
    size: tuple[int, int] | None = None
    counts: str | list[int] | None = None


_SEGMENTATION: Any = msgspec.json.Decoder(list[list[float] | float] | _Encoded | str | None, strict=False)


class MaskError(ValueError):
    """Says what is wrong, in words that follow the name of a record."""


def parse_mask(raw: msgspec.Raw, width: int, height: int) -> Mask | None:
    """None where the record has no mask, and no polygons where none of its polygons has three points.

    A width of 0 stands for an image of unknown size.
    """
    try:
        value = _SEGMENTATION.decode(raw) if raw else None
    except msgspec.ValidationError as error:
        raise MaskError(f"has a segmentation that is neither polygons nor run lengths ({error})") from None
    if isinstance(value, _Encoded):
        return _parse_encoded(value, width, height)
    if not value:
        return None
    if isinstance(value, str):
        raise MaskError("has text in place of a segmentation")
    return _parse_polygons(value if list in map(type, value) else [value], width, height)


def _parse_polygons(polygons: list[Any], width: int, height: int) -> Mask | None:
    if not any(polygons):
        return None
    if not width:
        raise MaskError("has polygons, on an image with no width and height")
    reach = 10 * max(width, height)  # drawing a polygon takes memory in proportion to its outline
    for polygon in polygons:
        if not isinstance(polygon, list) or len(polygon) % 2:
            raise MaskError("has a polygon that is not a flat list of x, y pairs")
    whole = [polygon for polygon in polygons if len(polygon) >= 6]
    if not whole and len(polygons) >= 3 and all(len(polygon) == 2 for polygon in polygons):
        raise MaskError("has a list of [x, y] points in place of a polygon, which is [[x1, y1, x2, y2, ...]]")
    if not all(math.hypot(*polygon) <= reach * len(polygon) ** 0.5 for polygon in whole):  # which NaN fails too
        raise MaskError("has a polygon that reaches far beyond its image")
    return whole


def _parse_encoded(value: _Encoded, width: int, height: int) -> Rle | None:
    if not value.counts:
        return None
    if value.size is None or not all(0 < side <= MAX_IMAGE_SIDE for side in value.size):
        raise MaskError("has a run-length mask without a valid size")
    if width and value.size != (height, width):
        raise MaskError(f"has a mask of size {list(value.size)} on an image of height {height} and width {width}")
    pixels = math.prod(value.size)
    # pycocotools would fill a short one with stray memory.
    if not _fits(value.counts, pixels) or _fits(value.counts, pixels - 1):
        raise MaskError("has a mask whose run lengths do not add up to its size")
    encoded = {"size": list(value.size), "counts": value.counts}
    return as_text(rle.frPyObjects(encoded, *value.size)) if isinstance(value.counts, list) else encoded


def _fits(counts: str | list[int], pixels: int) -> bool:
    try:
        rle.area({"size": [pixels, 1], "counts": counts})
    except (ValueError, OverflowError, TypeError):
        return False
    return True


def as_text(encoded: Rle) -> Rle:
    """A run-length encoding as JSON holds it."""
    counts = encoded["counts"]
    size = [int(side) for side in encoded["size"]]
    return {"size": size, "counts": counts.decode() if isinstance(counts, bytes) else counts}


def encode_masks(masks: np.ndarray) -> list[Rle]:
    """From N x H x W booleans."""
    return [as_text(rle.encode(mask)) for mask in masks.astype(bool, copy=False)]


def to_rle(mask: Mask, width: int, height: int) -> Rle:
    return mask if isinstance(mask, dict) else as_text(rle.merge(rle.frPyObjects(mask, height, width)))
