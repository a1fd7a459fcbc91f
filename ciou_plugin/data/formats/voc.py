"""Pascal VOC: an XML file for each image.

A split's annotations are a folder of those files, or a list of their names such as ImageSets/Main/val.txt.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

import msgspec

from ciou_plugin.data.cache import ImageCache
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco, folders
from ciou_plugin.data.formats.folders import IMAGE_SUFFIXES, Splits, files_at, files_below, split_of, without_suffix
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError

NEEDS_IMAGES = False
IF_EMPTY = "use a split whose XML files hold objects"
CORNERS = ("xmin", "ymin", "xmax", "ymax")
CHALLENGE = re.compile(r"VOC20\d\d")  # as in "The VOC2007 Database"
XML_FOLDERS = ("Annotations", "annotations")
NAME_FILES = ("labels.txt", "classes.txt")


def owns(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".txt"


def find_splits(folder: Path) -> Splits:
    for depth in range(folders.MAX_DEPTH):
        found: Splits = {}
        for lists in files_at(folder, depth, "[iI]mage[sS]ets"):
            for split, path in _lists(lists).items() if _xml_folder(lists / "Main") else ():
                found.setdefault(split, []).append(path)
        if found:
            return found
    return _xml_folders(folder)


def _lists(folder: Path) -> dict[str, Path]:
    """Main also holds a list for each class, such as cat_train.txt."""
    files = files_at(folder / "Main" if (folder / "Main").is_dir() else folder, 0, "*.txt")
    named = {path.stem.lower(): path for path in files if path.stat().st_size}
    found = {folders.SPLIT_WORDS[name]: path for name, path in named.items() if name in folders.SPLIT_WORDS}
    if "trainval" in named and not {"train", "val"} <= set(found):
        found.setdefault("train", named["trainval"])
    return found


def _xml_folders(folder: Path) -> Splits:
    """For each split, the one folder that holds all of its XML files."""
    places: dict[str, list[Path]] = {}
    for depth in range(folders.MAX_DEPTH):
        firsts = {path.parent: path for path in files_at(folder, depth, "*.[xX][mM][lL]")}
        for place, path in firsts.items():
            if re.search(r"<annotation[\s>]", folders.beginning(path, 2**10)):
                places.setdefault(split_of(place.relative_to(folder).parts) or "all", []).append(place)
    found: Splits = {}
    for split, each in places.items():
        common = Path(os.path.commonpath(each))
        found[split] = [common] if (split_of(common.relative_to(folder).parts) or "all") == split else each
    return found


def _xml_folder(lists: Path) -> Path | None:
    near = (base / name for base in (lists, *lists.parents[:2]) for name in XML_FOLDERS)
    return next(filter(Path.is_dir, near), None)


def read(source: Source, cache: ImageCache, faults: Faults) -> tuple[coco.AnnotationFile, Path | None]:
    """Category ids count from 1, in the order of labels.txt or classes.txt, or else of the alphabet."""
    place, files = _xml_files(source.annotations, faults)
    folder, pictures = _pictures(source, place, files)
    images, labels, annotations = [], [], []
    broken: list[str] = []
    for (stem, path), id_ in zip(files.items(), folders.ids_from_names([f"{stem}.xml" for stem in files]), strict=True):
        root = _parse(path, broken) if path else Element("annotation")
        stated = _text(root, "filename")  # often out of date, so it counts only where no image is named like the file
        name = pictures.get(stem) or pictures.get(stated, stated) or f"{stem}.jpg"
        images.append(coco.ImageRecord(id_, name, None, *_size(root)))
        for label, record in _objects(root, id_, path, broken):
            labels.append(label)
            annotations.append(record)
    faults.add_each(broken, str, "correct the file, or export it again")
    if folder == place == source.annotations.absolute():  # LabelImg writes no file for an image that was skipped
        spare = sorted(set(pictures.values()) - {image.file_name for image in images})
        faults.add_each(spare, lambda name: f"{name!r} has no XML file", "it is left out", fatal=False)

    ids = {name: id_ for id_, name in enumerate(_classes(place, set(labels)), 1)}
    for record, label in zip(annotations, labels, strict=True):
        record.category_id = ids[label]
    categories = [coco.CategoryRecord(id_, name) for name, id_ in ids.items()]
    return coco.AnnotationFile(images, annotations, categories), folder


def _xml_files(annotations: Path, faults: Faults) -> tuple[Path, dict[str, str | None]]:
    """Their folder, and the split's files by their stems. A test split may list names that have none."""
    place = annotations.absolute() if annotations.is_dir() else _xml_folder(annotations.absolute().parent)
    if place is None:
        raise UserError(
            f"{annotations} is taken for a Pascal VOC list, but no Annotations folder is near it: "
            "name a COCO file, a YOLO data.yaml, or a folder of XML files."
        )
    files: dict[str, str | None] = {without_suffix(name): f"{place}/{name}" for name in files_below(place, (".xml",))}
    if not annotations.is_dir():
        stems = (_stem(line, files) for line in folders.read_lines(annotations))
        files = {stem: files.get(stem) for stem in stems if stem in files or not stem.startswith("#")}
    missing = [stem for stem, path in files.items() if path is None] if any(files.values()) else []
    faults.add_each(missing, lambda stem: f"{stem}.xml is not in {place}", "put it there, or remove its line")
    return place, files


def _stem(line: str, stems: Collection[str]) -> str:
    """A line is a name. It may be followed by the flag of a class's list, or be written as a file's path."""
    if line in stems:
        return line
    name = re.sub(r"\s+(-1|0|1)$", "", line).replace("\\", "/")
    spellings = (name, without_suffix(name), without_suffix(name.rpartition("/")[2]))
    return next((each for each in spellings if each in stems), name)


def _pictures(source: Source, place: Path, stems: Collection[str]) -> tuple[Path, dict[str, str]]:
    """The folder of the images, and the names of its files by their stems."""
    names = ("JPEGImages", "Images", *folders.IMAGE_FOLDERS)
    near = [place, *(place.parent.parent / name / place.name for name in names)]
    near += [*(base / name for base in (place, place.parent) for name in names), place.parent]
    first = None
    for folder in [source.images] if source.images else filter(Path.is_dir, near):
        if pictures := {without_suffix(name): name for name in files_below(folder, IMAGE_SUFFIXES)}:
            if not pictures.keys().isdisjoint(stems):
                return folder, pictures
            first = first or (folder, pictures)
    return first or (source.images or place, {})


def _parse(path: str, broken: list[str]) -> Element:
    data = folders.read_bytes(path)
    try:
        root = fromstring(data)
        if root.tag == "annotation":
            return root
        broken.append(f"{path} holds <{root.tag}> in place of <annotation>")
    except (ParseError, ValueError, LookupError) as error:  # the last two for an encoding that it lacks
        broken.append(f"{path} is not valid XML ({error})")
    return Element("annotation")


def _text(parent: Element | None, tag: str) -> str:
    return "" if parent is None else parent.findtext(tag, "").strip()


def _size(root: Element) -> tuple[float, float]:
    """0 where the file gives none, so that it is taken from the image."""
    try:
        return float(_text(root.find("size"), "width")), float(_text(root.find("size"), "height"))
    except ValueError:
        return 0, 0


def _objects(
    root: Element, image_id: coco.Id, path: str | None, broken: list[str]
) -> Iterator[tuple[str, coco.AnnotationRecord]]:
    """The challenge's own files count pixels from 1, with both ends inside the box. Annotation tools count from 0."""
    shift = 1 if CHALLENGE.search(_text(root.find("source"), "database")) else 0
    for number, element in enumerate(root.findall("object"), 1):
        place, box = coco.Place(f"object {number} of {path}"), element.find("bndbox")
        corners = [] if box is None else [box.findtext(corner, "") for corner in CORNERS]
        try:
            left, top, right, bottom = map(float, corners)
        except ValueError:
            left = top = right = bottom = math.nan
        if not (left <= right and top <= bottom):
            broken.append(f"{place} has " + (f"the xmin, ymin, xmax and ymax {corners}" if corners else "no <bndbox>"))
        elif not (name := _text(element, "name")):
            broken.append(f"{place} has no <name>")
        else:
            bbox = left - shift, top - shift, right - left + shift, bottom - top + shift
            record = coco.AnnotationRecord(image_id, 0, place, bbox)
            record.iscrowd = _text(element, "difficult").lower() in ("1", "1.0", "true")
            if (attributes := element.find("attributes")) is not None:  # CVAT's
                values = {_text(each, "name"): _text(each, "value") for each in attributes}
                record.attributes = msgspec.Raw(msgspec.json.encode(values))
            yield name, record


def _classes(place: Path, in_use: set[str]) -> list[str]:
    for file in (base / name for base in (place, place.parent) for name in NAME_FILES):
        if file.is_file() and in_use <= set(names := folders.read_lines(file)):
            return list(dict.fromkeys(names))
    return sorted(in_use)
