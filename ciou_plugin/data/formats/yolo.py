"""YOLO labels: a text file for each image, with a line for each object, in fractions of the image's size.

A split's annotations are a data.yaml, Darknet's obj.data, or a file of class names such as classes.txt. The
file alone stands for the validation split, and `data.yaml#train` or `data.yaml#test` for the others. A folder
or a list of images is one split, with the class names that lie near it.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np

from ciou_plugin.data.boxes import check_format, outside, to_xywh
from ciou_plugin.data.cache import ImageCache
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco, folders, yolo_files
from ciou_plugin.data.formats.folders import IMAGE_SUFFIXES, Splits, files_below, split_of, without_suffix
from ciou_plugin.data.formats.yolo_files import DataFile, file_and_split, is_data_file, read_data_file
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError

IF_EMPTY = "put the labels of images/NAME.jpg in labels/NAME.txt, or beside the image"
CONTENTS = re.compile(r"\A\s*\d+(\.0*)?([ \t]+-?[\d.]+([eE][-+]?\d+)?){4}")
BACKGROUND = "it counts as background, and `ciou data check` names the label files that are not used"
NO_NAMES = (
    "no one list of class names lies near: write them into a classes.txt there, one a line, from class 0, "
    "or give a data.yaml both `names:` and the paths `train:` and `val:`."
)
LINE = "write `class x_centre y_centre width height`, or a class and a polygon's points, in fractions of the image"
CHOOSE = "give the data.yaml `task: segment` if these are polygons, or `kpt_shape:` or `task: detect` if not"
DECIMALS = 2  # of a pixel, as in COCO. More would only keep the error of the rounded fractions


def owns(path: Path) -> bool:
    return is_data_file(path) or path.is_dir() or path.suffix.lower() == ".txt"


def find_splits(folder: Path) -> Splits:
    """`folder` may also be the data file itself."""
    found: Splits = {}
    described = list(map(read_data_file, [folder] if folder.is_file() else yolo_files.find(folder)))
    for data in described:
        for split in _splits(data):
            whole = split_of(data.file.relative_to(folder).parts[:-1]) if split == "all" else None
            path = Path(f"{data.file}#{split}") if split in ("train", "test") else data.file
            found.setdefault(whole or split, []).append(path)
    if folder.is_dir() and not any(data.entries for data in described):
        for split, places in folders.label_folders(folder, ".txt", CONTENTS).items():
            if split not in found and (split != "all" or not found) and yolo_files.find_near(places[0]):
                found[split] = places
    return found


def _splits(data: DataFile) -> list[str]:
    """The splits of a data file, without those that are empty or repeat another."""
    if not data.entries:
        by_split = _images_near(data.file)
        labelled = any(_label_files([image for images in by_split.values() for image in images]))
        return [split for split in by_split if labelled and (split != "all" or len(by_split) == 1)]
    found: dict[str, list[Path | None]] = {}
    for split, entries in data.entries.items():
        places = list(map(data.locate, entries))
        if not all(places):
            if split != "test" and not data.roboflow:  # Roboflow names three splits, whichever there are
                found[split] = places
        elif places not in found.values() and any(any(_images_in(each, data)) for each in places if each):
            found[split] = places
    return list(found or data.entries)  # where none is there, reading them says so


def _images_near(place: Path) -> dict[str, list[str]]:
    """The images that a folder of labels or a file of class names is for, by the splits in their folders' names."""
    root = (place if place.is_dir() else place.parent).absolute()
    if "labels" in root.parts[-2:] and (beside := Path("/images".join(str(root).rsplit("/labels", 1)))).is_dir():
        root = beside
    found: dict[str, list[str]] = {}
    for name in files_below(root, IMAGE_SUFFIXES):
        found.setdefault(split_of(name.split("/")[:-1]) or "all", []).append(f"{root}/{name}")
    return found


def _images(source: Source) -> tuple[DataFile, list[str]]:
    """What is stated, and the split's image files."""
    file, split = file_and_split(source.annotations)
    if is_data_file(file):
        data = read_data_file(file)
    else:
        near = list(map(read_data_file, yolo_files.find_near(file)))
        if not near or any(each.names != near[0].names for each in near):
            raise UserError(f"{file} is taken for YOLO labels, but {NO_NAMES}")
        # Only what it says of classes and lines applies.
        entries = {} if file.is_dir() else {split: [file.name]}
        data = msgspec.structs.replace(near[0], file=file, path="", entries=entries)
    places = {entry: data.locate(entry) for entry in data.entries.get(split, ())}
    lists = [place for place in places.values() if place and not place.is_dir()]
    if source.images:  # it takes the place of the split's folders, and of those that its lists name
        listed = {os.path.basename(image) for place in lists for image in _images_in(place, data)}
        images = _images_in(source.images, data)
        return data, [image for image in images if not lists or os.path.basename(image) in listed]
    if not data.entries:
        by_split = _images_near(file)
        whole = [name for each in by_split.values() for name in each if split == "val"]
        return data, by_split.get(split, whole)
    if not places:
        raise UserError(f"{file} names no {split} split: add `{split}:`, or make one with `ciou data split`.")
    found: list[str] = []
    for entry, place in places.items():
        if place is None:
            raise UserError(f"{file} has `{split}: {entry}`, which is not there: put it there, or correct the path.")
        found += _images_in(place, data)
    return data, list(dict.fromkeys(found))


def _images_in(place: Path, data: DataFile) -> Iterator[str]:
    """A folder, one image, or a text file of paths. Those start from its own folder, or from the data set's."""
    place = Path(os.path.abspath(place))  # links stay, as the labels lie beside them
    if place.is_dir():
        yield from (f"{place}/{name}" for name in files_below(place, IMAGE_SUFFIXES))
    elif place.suffix.lower() in IMAGE_SUFFIXES:
        yield str(place)
    else:
        lines = [line.replace("\\", "/") for line in folders.read_lines(place) if ".DS_Store" not in line]
        ends = {"train": [min(lines), max(lines)]} if lines else {}  # all lines share the folders that these share
        roots = (place, ""), (data.file, data.path), (place, "..")
        starts = [DataFile(file, entries=ends, path=root) for file, root in roots]
        found: dict[str, str] = {}
        for line in lines:
            folder, _, name = line.rpartition("/")
            if folder not in found:
                if not (path := next(filter(None, (start.locate(line) for start in starts)), None)):
                    yield os.path.abspath(place.parent / line)
                    continue
                found[folder] = str(path.parent)
            yield f"{found[folder]}/{name}"


def _label_files(images: Sequence[str]) -> list[str | None]:
    """Each image's label file, if it has one.

    Labels lie where `labels` stands for the last `images` in the path, or else beside the images.
    """
    stems: dict[str, set[str]] = defaultdict(set)
    parted = [(folder, without_suffix(name)) for folder, _, name in (image.rpartition("/") for image in images)]
    for folder, stem in parted:
        stems[folder].add(stem)
    tables = {}
    for folder, wanted in stems.items():
        places = [*_label_folders(folder), *_label_folders(os.path.realpath(folder)), folder]
        listings = (
            {name[:-4]: f"{place}/{name}" for name in os.listdir(place) if name[-4:].lower() == ".txt"}
            for place in places
            if os.access(place, os.R_OK)
        )
        tables[folder] = next((listing for listing in listings if not wanted.isdisjoint(listing)), {})
    return [tables[folder].get(stem) for folder, stem in parted]


def _label_folders(images: str) -> list[str]:
    found = re.fullmatch(r"(.*)/(?:JPEG)?images(/.*)?", images, re.I)
    return [f"{found[1]}/{name}{found[2] or ''}" for name in ("labels", "Labels")] if found else []


def read(source: Source, cache: ImageCache, faults: Faults) -> coco.Labels:
    """Category ids count from 1, as in the results files of Ultralytics."""
    data, paths = _images(source)
    if not paths:
        raise UserError(f"{source.annotations} leads to no image: add the split's images, or correct their path.")
    root = os.path.dirname(os.path.commonprefix(paths)).rstrip("/")
    names = [path[len(root) + 1 :] for path in paths]
    ids, labels = folders.ids_from_names(names), _label_files(paths)
    folder = Path(root or "/").resolve()
    examined = cache.examine([f"{folder}/{name}" for name in names])
    images, files, labelled = [], [], any(labels)
    for id_, name, label in zip(ids, names, labels, strict=True):
        facts = examined[f"{folder}/{name}"]
        images.append(coco.ImageRecord(id_, name, width=facts.width, height=facts.height))
        if label and not facts.error:
            files.append((label, images[-1]))
        elif labelled and not label:
            faults.add(f"{name!r} has no label file", BACKGROUND, fatal=False)
    categories = [coco.CategoryRecord(index + 1, name) for index, name in data.names.items()]
    contents = coco.AnnotationFile(images, _objects(files, data, faults), categories, "xywh")
    return coco.Labels(contents, folder, list(filter(None, labels)))


def _objects(
    files: Sequence[tuple[str, coco.ImageRecord]], data: DataFile, faults: Faults
) -> list[coco.AnnotationRecord]:
    """`files` holds each label file's path, and its image, whose size is known."""
    records: list[coco.AnnotationRecord] = []
    lines, longer = [], {}
    values: list[str] = []  # five for each line: the class and the box
    sides: list[float | None] = []
    for path, image in files:
        for number, line in enumerate(folders.read_text(path).splitlines(), 1):
            if words := line.split():
                if len(words) > 5:
                    longer[len(records)] = _numbers(words[1:]).clip(-9, 9)  # nothing so far out is used
                values += words[:5] if len(words) >= 5 else ["nan"] * 5
                sides += image.width, image.height
                records.append(coco.AnnotationRecord(image.id, 0, coco.Place(f"line {number} of {path}")))
                lines.append(line)
    numbers, sizes = _numbers(values).reshape(-1, 5), np.array(sides).reshape(-1, 2)
    labels, given, scales = numbers[:, 0], numbers[:, 1:], np.tile(sizes, 2)
    polygons = longer if longer and _are_polygons(longer, records, data, faults) else {}
    if data.box_format is None:
        given[list(polygons)] = 0  # these take no part in the check
        check_format(given * scales, "cxcywh", sizes, faults, "give the data.yaml a `box_format:` of {}")
    boxes = to_xywh(given, (data.box_format or "cxcywh").removesuffix("n"), sizes)
    for row, points in polygons.items():
        points = points.reshape(-1, 2) if _may_be_polygon(points) else np.full((1, 2), math.nan)
        low, high = points.min(axis=0), points.max(axis=0)
        boxes[row] = *((low + high) / 2 - (high - low) / 2), *(high - low)  # rounded as in stored fingerprints
        pixels = (points * sizes[row]).round(DECIMALS).ravel().tolist()
        records[row].segmentation = msgspec.Raw(msgspec.json.encode([pixels]))

    sound = ((boxes >= (-2, -2, 0, 0)) & (boxes <= 2)).all(axis=1) & np.isfinite(labels)  # an object may overhang
    named = np.isin(labels, list(data.names))
    faults.add_each(~sound, lambda row: f"{records[row].id} is {lines[row].strip()[:80]!r}", LINE)
    faults.add_each(
        sound & ~named,
        lambda row: f"{records[row].id} has the class {labels[row]:g}, which has no name",
        f"add it to the {len(data.names)} names, which are counted from 0",
    )
    keep = sound & named
    records, boxes = list(compress(records, keep)), (boxes * scales)[keep].round(DECIMALS)
    for record, label, *box in zip(records, labels[keep].astype(int).tolist(), *boxes.T.tolist(), strict=True):
        record.category_id, record.bbox = label + 1, tuple(box)
    return records


def _are_polygons(
    longer: dict[int, np.ndarray], records: Sequence[coco.AnnotationRecord], data: DataFile, faults: Faults
) -> bool:
    """Whether the lines that hold more than a box are polygons. `longer` has their values after the class."""

    def length(row: int) -> str:
        return f"{records[row].id} has {len(longer[row]) - 4} more than a box's four values"

    if data.kpt_shape:
        wrong = [row for row, values in longer.items() if len(values) != 4 + math.prod(data.kpt_shape)]
        faults.add_each(wrong, length, f"correct `kpt_shape:`, which makes it {math.prod(data.kpt_shape)}")
        return False
    if data.task in ("segment", "obb"):
        return True
    if data.task not in ("detect", "pose"):
        if len(set(map(len, longer.values()))) > 1:  # keypoints, scores and track ids are equally many on each line
            return True
        table = np.array(list(longer.values()))
        if outside(table[:, :4], "cxcywh", np.ones((len(table), 2))) > 0.15 * len(table):
            return True
        if table.shape[1] in (8, 9):
            gaps = table[:, 0:2] - table[:, 2:4] + table[:, 4:6] - table[:, 6:8]
            if np.median(np.abs(gaps).max(axis=1)) < 0.005:  # opposite sides are alike, as in an oriented box
                return True
        if all(map(_may_be_polygon, table)):
            faults.add_each(list(longer), length, CHOOSE)
            return False
    faults.add_each(list(longer), length, "those are left out, as keypoints, a score or a track id", fatal=False)
    return False


def _may_be_polygon(values: np.ndarray) -> bool:
    return len(values) % 2 == 0 and bool((np.abs(values - 0.5) < 1.4).all())  # a keypoint's visibility is 2


def _numbers(words: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(folders.number, words), float, len(words))
