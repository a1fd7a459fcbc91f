"""YOLO labels: a text file for each image, with a line for each object, in fractions of the image's size.

A split's annotations are the data.yaml, or a file of class names such as classes.txt. The file alone stands for the
validation split, and `data.yaml#train` or `data.yaml#test` for the others.
"""

# Paths of images stay text: a Path for each of 100,000 files takes a second at every step.
# ruff: noqa: PTH100, PTH119, PTH120, PTH208

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ciou_plugin.data.cache import Facts, ImageCache
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco, folders
from ciou_plugin.data.formats.folders import IMAGE_SUFFIXES, Splits, files_at, files_below, split_of, without_suffix
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError

NEEDS_IMAGES = True  # for their sizes
IF_EMPTY = "put the labels of images/NAME.jpg in labels/NAME.txt, or beside the image"
NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels")  # LabelImg's and Label Studio's, CVAT's, and Roboflow's
KEYS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
LINE = "write `class x_centre y_centre width height`, or a class and a polygon's points, in fractions of the image"
ENOUGH_TO_TELL = 10
DECIMALS = 2  # of a pixel, as in COCO. More would only keep the error of the rounded fractions


class Settings(NamedTuple):
    names: dict[int, str]
    entries: dict[str, list[str]] | None  # each split's folders and lists of images; None for a file of class names
    root: str = ""  # data.yaml's `path`
    keypoints: int = 0  # how many numbers follow the box in a pose data set
    roboflow: bool = False


def owns(path: Path) -> bool:
    file = folders.file_and_split(path)[0]
    return file.suffix.lower() in (".yaml", ".yml") or file.name in NAME_FILES


def find_splits(folder: Path) -> Splits:
    """`folder` may also be the data.yaml itself."""
    found: Splits = {}
    for file in [folder] if folder.is_file() else _settings_files(folder):
        for split in _splits(file):
            whole = split_of(file.relative_to(folder).parts[:-1]) if split == "all" else None
            found.setdefault(whole or split, []).append(folders.split_in(file, split))
    return found


def _settings_files(folder: Path) -> list[Path]:
    for depth in range(folders.MAX_DEPTH):
        files = [file for file in files_at(folder, depth, "*.[yY]*[lL]") if owns(file) and _names_classes(file)]
        if files:
            return [file for file in files if file.stem in ("data", "dataset")] or files
    for depth in range(folders.MAX_DEPTH):
        if files := [file for name in NAME_FILES for file in files_at(folder, depth, name)]:
            return files
    return []


def _names_classes(file: Path) -> bool:
    """Unlike a model's or a run's YAML file."""
    keys = set(re.findall(r"""(?:^|[\r{,])[ \t]*["']?(\w+)["']?[ \t]*:""", folders.beginning(file).lower(), re.M))
    return bool(keys & {"names", "nc"} and keys & {"train", "val"})


def _splits(file: Path) -> list[str]:
    settings = _settings(file)
    if settings.entries is None:
        by_split = _images_near(file)
        labelled = any(_label_files([image for images in by_split.values() for image in images])[0])
        return [split for split in by_split if labelled and (split != "all" or len(by_split) == 1)]
    found: dict[str, list[Path | None]] = {}
    for split, entries in settings.entries.items():
        places = [_locate(entry, file, settings) for entry in entries]
        expected = split != "test" and not settings.roboflow  # Roboflow names three splits, whichever there are
        if (all(places) and places not in found.values()) or (expected and not all(places)):
            found[split] = places
    return list(found or settings.entries)  # where none is there, reading them says so


def _settings(file: Path) -> Settings:
    if file.name in NAME_FILES:
        return Settings(dict(enumerate(map(str.strip, folders.read_text(file).rstrip().splitlines()))), None)
    stated = _read_yaml(file)
    entries = {split: stated[key] for split, keys in KEYS.items() for key in keys if key in stated}
    entries = {split: [entry] if isinstance(entry, str) else entry for split, entry in entries.items()}
    try:
        count = msgspec.convert(stated.get("nc"), int | None, strict=False)
        names = stated.get("names") or [f"class_{index}" for index in range(min(count or 0, coco.MAX_CLASSES + 1))]
        settings = Settings(
            msgspec.convert(dict(enumerate(names)) if isinstance(names, list) else names, dict[int, str], strict=False),
            msgspec.convert(entries, dict[str, list[str]]),
            msgspec.convert(stated.get("path", ""), str),
            math.prod(msgspec.convert(stated.get("kpt_shape", [0]), list[int], strict=False)),
            "roboflow" in stated,
        )
    except msgspec.ValidationError:
        settings = Settings({}, {})
    if not settings.names or not settings.entries:
        raise UserError(f"{file} is no YOLO data file: give it `train:` and `val:` paths, and a list of `names:`.")
    if count not in (None, len(settings.names)):
        raise UserError(f"{file} has `nc: {count}` but {len(settings.names)} names: correct one of them.")
    return settings


def _read_yaml(file: Path) -> dict[str, Any]:
    """The keys that have a value. Every value is text, so that a class may be named "no" or "010"."""
    import yaml  # type: ignore[import-untyped]

    try:
        stated = yaml.load(folders.read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML ({' '.join(str(error).split())[:200]}): correct it.") from None
    pairs = stated.items() if isinstance(stated, dict) else ()
    return {key.lower(): value for key, value in pairs if value not in ("", "null", "~", [])}


def _locate(entry: str, file: Path, settings: Settings) -> Path | None:
    """Data are often moved away from the `path` that they were saved with, and Roboflow writes a needless `../`."""
    here, root = file.absolute().parent, settings.root.replace("\\", "/")
    parts = re.split(r"[\\/]", entry.rstrip("\\/"))
    bases = [here / root, here, *([here.parent / root, here / "datasets" / root, Path.cwd() / root] if root else [])]
    stated = [base / "/".join(parts) for base in bases]
    tails = [parts[start:] for start in range(1, len(parts))]
    moved = [here.joinpath(*tail) for tail in tails if split_of(tail) == split_of(parts[-3:])]
    return next(filter(os.path.exists, moved + stated if settings.roboflow else stated + moved), None)


def _images_near(file: Path) -> dict[str, list[str]]:
    """The images that a file of class names is for, by the splits that their folders are named after."""
    root = file.absolute().parent
    if "labels" in root.parts[-2:] and (beside := Path("/images".join(str(root).rsplit("/labels", 1)))).is_dir():
        root = beside
    found: dict[str, list[str]] = {}
    for name in files_below(root, IMAGE_SUFFIXES):
        found.setdefault(split_of(name.split("/")[:-1]) or "all", []).append(f"{root}/{name}")
    return found


def _images(source: Source, settings: Settings) -> tuple[list[str], bool]:
    """The split's image files, and whether they are all that their folders hold."""
    file, split = folders.file_and_split(source.annotations)
    places = {entry: _locate(entry, file, settings) for entry in (settings.entries or {}).get(split, ())}
    lists = [place for place in places.values() if place and not place.is_dir()]
    if source.images is not None:  # it takes the place of the split's folders, and of those that its lists name
        listed = {os.path.basename(image) for place in lists for image in _images_in(place, file, settings)}
        images = _images_in(source.images, file, settings)
        return [image for image in images if not lists or os.path.basename(image) in listed], not lists
    if settings.entries is None:
        near = _images_near(file)
        return near.get(split) or [image for each in near.values() for image in each if split == "val"], True
    if not places:
        raise UserError(f"{file} names no {split} split: add `{split}:`, or make one with `ciou data split`.")
    found: list[str] = []
    for entry, place in places.items():
        if place is None:
            raise UserError(f"{file} has `{split}: {entry}`, which is not there: correct that line, or `path:`.")
        found += _images_in(place, file, settings)
    return list(dict.fromkeys(found)), not lists


def _images_in(place: Path, file: Path, settings: Settings) -> Iterator[str]:
    """A folder, one image, or a text file of paths."""
    place = Path(os.path.abspath(place))  # links stay, as the labels lie beside them
    if place.is_dir():
        yield from (f"{place}/{name}" for name in files_below(place, IMAGE_SUFFIXES))
    elif place.suffix.lower() in IMAGE_SUFFIXES:
        yield str(place)
    else:
        found: dict[str, str] = {}
        for line in folders.read_lines(place):
            folder, _, name = line.replace("\\", "/").rpartition("/")
            if folder not in found:  # paths start from the list's own folder, or from the data set's
                near = (_locate(f"{folder or '.'}/{name}", start, settings) for start in (place, file))
                if (path := next(filter(None, near), None)) is None:
                    yield os.path.abspath(place.parent / folder / name)
                    continue
                found[folder] = os.path.abspath(path.parent)
            yield f"{found[folder]}/{name}"


def _label_files(images: Sequence[str]) -> tuple[list[str | None], list[str]]:
    """Each image's label file, if it has one, and the label files in the same folders that belong to no image.

    Labels lie where `labels` stands for the last `images` in the path, or else beside the images.
    """
    stems: dict[str, set[str]] = defaultdict(set)
    parted = [(folder, without_suffix(name)) for folder, _, name in (image.rpartition("/") for image in images)]
    for folder, stem in parted:
        stems[folder].add(stem)
    tables, spare = {}, []
    for folder, wanted in stems.items():
        places = [*_label_folders(folder), *_label_folders(os.path.realpath(folder)), folder]
        listings = (
            {name[:-4]: f"{place}/{name}" for name in os.listdir(place) if name[-4:].lower() == ".txt"}
            for place in places
            if os.access(place, os.R_OK)
        )
        table = tables[folder] = next((listing for listing in listings if not wanted.isdisjoint(listing)), {})
        spare += [path for stem, path in table.items() if stem not in wanted and not _is_no_label(stem)]
    return [tables[folder].get(stem) for folder, stem in parted], sorted(spare)


def _label_folders(images: str) -> list[str]:
    found = re.fullmatch(r"(.*)/(?:JPEG)?images(/.*)?", images, re.I)
    return [f"{found[1]}/{name}{found[2] or ''}" for name in ("labels", "Labels")] if found else []


def _is_no_label(stem: str) -> bool:
    return stem.startswith((".", "README")) or stem == "classes" or stem in folders.SPLIT_WORDS


def read(source: Source, cache: ImageCache, faults: Faults) -> tuple[coco.AnnotationFile, Path | None]:
    """Category ids count from 1, as in the results files of Ultralytics."""
    settings = _settings(folders.file_and_split(source.annotations)[0])
    paths, whole_folders = _images(source, settings)
    if not paths:
        raise UserError(f"{source.annotations} leads to no image: correct the path of the split's images.")
    root = os.path.dirname(os.path.commonprefix(paths)).rstrip("/")
    names = [path[len(root) + 1 :] for path in paths]
    ids, (labels, spare) = folders.ids_from_names(names), _label_files(paths)
    folder = Path(root or "/").resolve()
    examined = cache.examine([f"{folder}/{name}" for name in names])
    sizes = [(facts.width, facts.height) if isinstance(facts, Facts) else (0, 0) for facts in examined]

    if any(labels):
        unlabelled = [name for name, label in zip(names, labels, strict=True) if label is None]
        faults.add_each(unlabelled, lambda name: f"{name!r} has no label file", "it counts as background", fatal=False)
    faults.add_each(spare if whole_folders else [], lambda path: f"{path} has no image", "it is left out", fatal=False)
    files = [(label, id_, size) for label, id_, size in zip(labels, ids, sizes, strict=True) if label and size[0]]
    images = [coco.ImageRecord(id_, name, None, *size) for id_, name, size in zip(ids, names, sizes, strict=True)]
    categories = [coco.CategoryRecord(index + 1, name) for index, name in settings.names.items()]
    return coco.AnnotationFile(images, _annotations(files, settings, faults), categories), folder


def _annotations(
    files: Sequence[tuple[str, coco.Id, tuple[int, int]]], settings: Settings, faults: Faults
) -> list[coco.AnnotationRecord]:
    """`files` holds each label file's path, and its image's id and size."""
    records, lines = [], []
    values: list[Any] = []  # five for each line: the class and the box
    sizes: list[int] = []
    for path, image_id, size in files:
        for number, line in enumerate(folders.read_text(path).splitlines(), 1):
            if words := line.split():
                record = coco.AnnotationRecord(image_id, 0, coco.Place(f"line {number} of {path}"))
                values += words[:5] if len(words) in (5, 5 + settings.keypoints) else _polygon(words, size, record)
                sizes += size
                records.append(record)
                lines.append(line)
    numbers = _numbers(values).reshape(-1, 5)
    labels, boxes = numbers[:, 0], numbers[:, 1:]
    sound = ((boxes >= (-1, -1, 0, 0)) & (boxes <= 2)).all(axis=1) & np.isfinite(labels)  # an object may overhang
    named = np.isin(labels, list(settings.names))
    faults.add_each(np.flatnonzero(~sound), lambda row: f"{records[row].id} is {lines[row].strip()[:80]!r}", LINE)
    faults.add_each(
        np.flatnonzero(sound & ~named),
        lambda row: f"{records[row].id} has the class {labels[row]:g}, which has no name",
        f"add it to the {len(settings.names)} names, which are counted from 0",
    )
    if convention := _other_convention(boxes[sound]):
        faults.add(f"the lines look like `class {convention}`", LINE)

    keep = sound & named
    records, boxes = list(compress(records, keep)), boxes[keep]
    boxes[:, :2] -= boxes[:, 2:] / 2
    pixels = (boxes * np.tile(np.reshape(sizes, (-1, 2))[keep], 2)).round(DECIMALS)
    for record, label, *box in zip(records, labels[keep].astype(int).tolist(), *pixels.T.tolist(), strict=True):
        record.category_id, record.bbox = label + 1, tuple(box)
    return records


def _numbers(words: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(_number, words), np.float64, len(words))


def _number(word: Any) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


def _polygon(words: list[str], size: tuple[int, int], record: coco.AnnotationRecord) -> list[Any]:
    """Gives the record its segmentation, and returns the line as it would be for the box around that."""
    if len(words) < 7 or len(words) % 2 == 0:
        return [np.nan] * 5
    points = _numbers(words[1:]).reshape(-1, 2).clip(-9, 9)  # what lies so far out is refused, and must not overflow
    record.segmentation = msgspec.Raw(msgspec.json.encode([(points * size).round(DECIMALS).ravel().tolist()]))
    (left, top), (right, bottom) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    return [words[0], (left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _other_convention(boxes: np.ndarray) -> str | None:
    """Many boxes overhang their image as they are read, and nearly none would if they were read another way."""
    first, second = boxes[:, :2], boxes[:, 2:]
    if len(boxes) < ENOUGH_TO_TELL or (np.abs(first - 0.5) + second / 2 > 0.51).any(axis=1).mean() < 0.15:
        return None
    if (first < second).all(axis=1).mean() > 0.9:
        return "x1 y1 x2 y2"
    return "left top width height" if (first + second <= 1.01).all(axis=1).mean() > 0.98 else None
