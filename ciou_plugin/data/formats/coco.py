"""The records of COCO's JSON files, as loosely typed as exporters write them, and the limits on their size."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from ciou_plugin.errors import UserError
from ciou_plugin.files import write_text

T = TypeVar("T")
Id = int | float | str

MAX_FILE_BYTES = 8 * 2**30  # COCO train2017 has 0.44 GiB
MAX_CLASSES = 20_000  # LVIS has 1,203
MAX_IMAGE_SIDE = 65_535  # so that a mask's pixels can be counted in 32 bits


class ImageRecord(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None  # LVIS has no file_name
    width: float | None = None
    height: float | None = None
    video_id: Any = None
    neg_category_ids: tuple[Id, ...] | None = None  # these two are LVIS's
    not_exhaustive_category_ids: tuple[Id, ...] | None = None


class CategoryRecord(msgspec.Struct, gc=False):
    id: Id
    name: str | int
    supercategory: Any = None
    frequency: Any = None  # LVIS's "r", "c" or "f"


class AnnotationRecord(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    id: Any = None  # only ever shown in messages
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | int | float | str | None = None
    ignore: bool | int | float | str | None = None
    segmentation: msgspec.Raw = msgspec.Raw()  # most of a file's bytes, so parsed only where it is needed


class AnnotationFile(msgspec.Struct):
    images: list[ImageRecord]
    annotations: list[AnnotationRecord] = []  # test-dev's file has none
    categories: list[CategoryRecord] = []


class ResultRecord(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw()


def decode(path: Path, shape: type[T], expected: str) -> T:
    """The contents of a JSON file. `expected` says what it should hold, for the message where it does not."""
    text = _read_text(path)
    try:
        return msgspec.json.decode(text, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} should hold {expected}, so correct this or name another file: {error}.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({_locate(error, text)}): correct it or export it again.") from None


def write(path: Path, value: Any) -> None:
    """Write compact JSON in ASCII, as pycocotools opens files in the locale's encoding."""
    text = msgspec.json.encode(value).decode()
    if not text.isascii():
        text = re.sub(r"[^\x00-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)
    write_text(path, text)


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB: divide it into parts.")
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}): name a COCO JSON file.") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (see byte {error.start}): save it as JSON in UTF-8.") from None


def _locate(error: Exception, text: str) -> str:
    """The parser's complaint, with a line and an excerpt in place of its byte offset."""
    found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
    if not found:
        return "it is empty or cut short" if isinstance(error, msgspec.DecodeError) else "it is nested too deeply"
    data, offset = text.encode(), int(found[2])
    line = data.count(b"\n", 0, offset) + 1
    excerpt = data[max(offset - 30, 0) : offset + 15].decode(errors="ignore")
    return f"{found[1]} on line {line}, near {' '.join(excerpt.split())!r}"


def canonical(identifier: Id) -> Id:
    """One value for the ways in which a file may spell the same id: 7, 7.0, "7" and "007"."""
    if isinstance(identifier, str) and identifier.strip().removeprefix("-").isdecimal():
        with suppress(ValueError):  # Python refuses thousands of digits
            return int(identifier)
    return identifier


def id_order(identifier: Id) -> tuple[bool, Id]:
    """A sort key: numbers, then text. COCO's scoring breaks ties between scores in this order of the images."""
    identifier = canonical(identifier)
    return isinstance(identifier, str), identifier


def look_up(references: Sequence[Id], positions: dict[Id, int]) -> np.ndarray:
    """The position that each reference stands for, or -1. The exact spelling comes first."""
    loosely = {canonical(identifier): position for identifier, position in positions.items()}
    table = {each: positions.get(each, loosely.get(canonical(each), -1)) for each in set(references)}
    return np.fromiter(map(table.__getitem__, references), np.int64, len(references))
