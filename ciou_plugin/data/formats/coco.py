"""COCO's JSON files. The records are as loosely typed as exporters write them. Other formats give them too."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from ciou_plugin.data.cache import ImageCache
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import folders
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from ciou_plugin.files import write_text

T = TypeVar("T")
Id = int | float | str

ANNOTATIONS = 'COCO annotations (an object with "images", "annotations" and "categories"; LabelMe needs labelme2coco)'
IF_EMPTY = "use a split that has labelled objects"
OTHER_TASKS = re.compile(r"captions_|person_keypoints_|panoptic_|stuff_")
CONTENTS = re.compile(r'"(images|annotations)"\s*:\s*\[\s*[{\]]|"categories"\s*:\s*\[.{60000}', re.S)
USUAL_NAME = re.compile(r"(instances_)?(train|val|valid|validation|test)\d*|_annotations\.coco")
MAX_CLASSES = 20_000  # LVIS has 1,203
MAX_IMAGE_SIDE = 65_535  # so that a mask's pixels can be counted in 32 bits


class Place(str):
    """Where a record stands in a file of another format, in words. It takes the place of the record's id."""

    __slots__ = ()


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
    attributes: msgspec.Raw = msgspec.Raw()  # CVAT's, which may hold a "rotation"


class AnnotationFile(msgspec.Struct):
    images: list[ImageRecord]
    annotations: list[AnnotationRecord] = []  # test-dev's file has none
    categories: list[CategoryRecord] = []
    box_format: str | None = None  # our own addition, and one of `boxes.BOX_FORMATS`


class Labels(NamedTuple):
    """What a format's reader gives."""

    contents: AnnotationFile
    images: Path | None  # their folder, where that is known
    files: list[str]  # the label files that were read
    shifted: Sequence[bool] = ()  # for each annotation, whether Roboflow's corners were moved back by a pixel


def find_splits(folder: Path) -> folders.Splits:
    """Of each split, only the files nearest the top count: deeper ones are copies, such as those of a work folder."""
    found: folders.Splits = {}
    for depth in range(folders.MAX_DEPTH):
        level: folders.Splits = {}
        for path in filter(_may_be_annotations, folders.files_at(folder, depth, "*.[jJ][sS][oO][nN]")):
            level.setdefault(folders.split_of(path.relative_to(folder).parts) or "all", []).append(path)
        for split, paths in level.items():
            found.setdefault(split, [path for path in paths if not OTHER_TASKS.match(path.name.lower())] or paths)
        if "train" in found and "val" in found:
            break
    return found


def _may_be_annotations(path: Path) -> bool:
    """By its contents. A file with one of the usual names counts even if it is broken, so that its fault is told."""
    name = path.stem.lower()
    if name.startswith("image_info_") or (OTHER_TASKS.match(name) and re.search(r"(train|val)201[47]", name)):
        return False
    return bool(CONTENTS.search(folders.beginning(path)) or USUAL_NAME.fullmatch(name))


def read(source: Source, cache: ImageCache, faults: Faults) -> Labels:
    return Labels(decode(source.annotations, AnnotationFile, ANNOTATIONS), source.images, [str(source.annotations)])


def decode(path: Path, shape: type[T], expected: str, text: str | None = None) -> T:
    """The contents of a JSON file. `expected` says what it should hold, for the message where it does not."""
    text = text or folders.read_text(path)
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


def look_up(references: Sequence[Id], positions: dict[Id, int]) -> np.ndarray:
    """The position that each reference stands for, or -1. The exact spelling comes first."""
    loosely = {canonical(identifier): position for identifier, position in positions.items()}
    table = {each: positions.get(each, loosely.get(canonical(each), -1)) for each in set(references)}
    return np.fromiter(map(table.__getitem__, references), np.int64, len(references))
