"""Pascal VOC: an XML file for each image.

A split's annotations are a folder of those files, or a list of their names such as ImageSets/Main/val.txt.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

import msgspec

from ciou_plugin.data.cache import ImageCache
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco, folders
from ciou_plugin.data.formats.folders import IMAGE_SUFFIXES, Splits, files_at, files_below, split_of, without_suffix
from ciou_plugin.data.records import Source

IF_EMPTY = "use a split whose XML files hold objects"
CORNERS = ("xmin", "ymin", "xmax", "ymax")
CHALLENGE = re.compile(r"VOC20\d\d")  # as in "The VOC2007 Database"
CONTENTS = re.compile(r"<annotation[\s>]")
DECLARED = re.compile(rb"""<\?xml[^>]*encoding=["']([\w.-]+)""")
IMAGE_FOLDER = re.compile(r"([a-z]+[_ -])?((jpe?g|png)?images?|imgs?|data)([_ -][a-z]+)?", re.I)
NAME_FILES = ("labels.txt", "classes.txt")
REMEDY = "correct the file, or export it again"


def owns(path: Path) -> bool:
    if path.is_dir():
        return any(files_below(path, ".xml"))
    return path.suffix.lower() == ".txt" and path.name not in NAME_FILES and _xml_folder(path) is not None


def find_splits(folder: Path) -> Splits:
    for depth in range(folders.MAX_DEPTH):
        found: Splits = {}
        for lists in files_at(folder, depth, "[iI]mage[sS]ets"):
            for split, path in _lists(lists).items():
                if owns(path):
                    found.setdefault(split, []).append(path)
        if found:
            return found
    return folders.label_folders(folder, ".xml", CONTENTS)


def _lists(folder: Path) -> dict[str, Path]:
    """Main also holds a list for each class, such as cat_train.txt."""
    files = files_at(folder / "Main" if (folder / "Main").is_dir() else folder, 0, "*.txt")
    named = {path.stem.lower(): path for path in files if path.stat().st_size}
    found = {folders.SPLIT_WORDS[name]: path for name, path in named.items() if name in folders.SPLIT_WORDS}
    if "trainval" in named:
        found.setdefault("train", named["trainval"])
    return found


def _xml_folder(list_file: Path) -> Path | None:
    above = list_file.absolute().parents[:3]
    near = (base / name for base in above for name in ("Annotations", "annotations", "ANNOTATIONS"))
    return next((place for place in near if place.is_dir() and (above[0].name == "Main" or owns(place))), None)


def read(source: Source, cache: ImageCache, faults: Faults) -> coco.Labels:
    """Category ids count from 1, in the order of labels.txt or classes.txt, or else of the alphabet."""
    place, files = _xml_files(source.annotations, faults)
    stated, images, objects, shifted = {}, [], [], []
    image_ids = folders.ids_from_names([f"{stem}.xml" for stem in files])
    for (stem, path), id_ in zip(files.items(), image_ids, strict=True):
        root = _parse(path, faults) if path else Element("annotation")
        stated[stem], database = _file_name(root), _text(root, "source/database")
        images.append(image := coco.ImageRecord(id_))
        with suppress(ValueError):  # the size is then taken from the image
            image.width, image.height = float(_text(root, "size/width")), float(_text(root, "size/height"))
        # Annotation tools count pixels from 0. Roboflow counts from 1. So does the challenge, with both ends included.
        roboflow, challenge = "roboflow" in database.lower(), bool(CHALLENGE.search(database))
        for record in _objects(root, id_, path, roboflow or challenge, challenge, faults):
            objects.append(record)
            shifted.append(roboflow)

    folder, pictures = _pictures(source, place, stated)
    for image, name in zip(images, _match_pictures(stated, pictures, place, faults), strict=True):
        image.file_name = name
    if source.annotations.is_dir():  # LabelImg writes no file for an image that was skipped
        spare = set().union(*pictures.values()) - {image.file_name for image in images}
        faults.add_each(sorted(spare), lambda name: f"{name!r} has no XML file", "it is left out", fatal=False)
    ids = {name: id_ for id_, name in enumerate(_classes(place, {each.category_id for each in objects}), 1)}
    for record in objects:
        record.category_id = ids[record.category_id]
    categories = [coco.CategoryRecord(id_, name) for name, id_ in ids.items()]
    contents = coco.AnnotationFile(images, objects, categories, "xywh")
    return coco.Labels(contents, folder, list(filter(None, files.values())), shifted)


def _xml_files(annotations: Path, faults: Faults) -> tuple[Path, dict[str, str | None]]:
    """Their folder, and the split's files by their stems. A test split may list names that have none."""
    place = annotations.absolute() if annotations.is_dir() else _xml_folder(annotations)
    assert place
    files: dict[str, str | None] = {without_suffix(name): f"{place}/{name}" for name in files_below(place, ".xml")}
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


def _file_name(root: Element) -> str:
    return re.split(r"[\\/]", _text(root, "filename"))[-1]


def _pictures(source: Source, place: Path, stated: dict[str, str]) -> tuple[Path, dict[str, list[str]]]:
    """The nearby folder that holds most of the images, and its files by their names and by their stems."""
    neighbours = files_at(place.parent, 0, "*") + files_at(place.parent.parent, 0, "*")
    above = [each for each in neighbours if IMAGE_FOLDER.fullmatch(each.name)]
    above.sort(key=lambda each: each.name.lower() not in ("jpegimages", "images"))
    near = [place, *(each if each.parent == place.parent else each / place.name for each in above), place.parent]
    # Folders are compared by the <filename>s that they hold, and then by the XML files' own names.
    wanted = set(stated.values()) - {""}, {stem.rpartition("/")[2] for stem in stated}
    split, most, best = split_of([place.name]), [0, 0], (source.images or place, dict[str, list[str]]())
    for folder in [source.images] if source.images else filter(Path.is_dir, near):
        if most == list(map(len, wanted)) or (any(most) and folder == place.parent):
            break
        pictures = defaultdict(list)
        for path in files_below(folder, IMAGE_SUFFIXES):
            *inner, name = path.split("/")
            if source.images or not split or split_of([folder.name, *inner]) in (None, split):
                pictures[name].append(path)
                pictures[without_suffix(name)].append(path)
        if (count := [len(each & pictures.keys()) for each in wanted]) > most:
            most, best = count, (folder, pictures)
    return best


def _match_pictures(
    stated: dict[str, str], pictures: dict[str, list[str]], place: Path, faults: Faults
) -> Iterator[str]:
    """For each XML file, the image that its <filename> names, or else the one that is named like the file."""
    claims = Counter(stated.values())
    twins = any(len(each) > 1 for each in pictures.values())  # as where masks lie beside the photos
    for stem, name in stated.items():
        inner, _, base = stem.rpartition("/")
        named = pictures.get(name, [])
        own = [] if twins and without_suffix(name) == base else pictures.get(base, [])
        if named and own and named[0] not in own:  # in a copy of another XML file, <filename> is out of date
            other = place / f"{without_suffix(named[0])}.xml"
            copied = claims[name] > 1 or (other.is_file() and _file_name(_parse(other, Faults(other))) == name)
            named = [] if copied else named + own
        found = named or own
        if len({each.rpartition("/")[2] for each in found}) == 1:  # of namesakes, the one in the same subfolder
            found = [each for each in found if each.rpartition("/")[0] == inner] or found
        if len(found) > 1:
            remedy = "give the XML file and its <filename> the name of the right one, and of it alone"
            faults.add(f"{stem}.xml may be about {found[0]!r} or {found[1]!r}", remedy)
        elif found and name and not named:
            stale = f"{stem}.xml names {name!r}, but {found[0]!r} is named like it"
            faults.add(stale, "the latter is read", fatal=False)
        yield found[0] if found else name or f"{stem}.jpg"


def _parse(path: Path | str, faults: Faults) -> Element:
    data = folders.read_bytes(path)
    try:
        root = fromstring(data.decode(found[1].decode()) if (found := DECLARED.match(data)) else data)
        if root.tag == "annotation":
            return root
        faults.add(f"{path} holds <{root.tag}> in place of <annotation>", REMEDY)
    except (ParseError, ValueError, LookupError) as error:  # the last two for its encoding
        invalid = f"not valid XML ({error}), in UTF-8 or the encoding that it declares"
        faults.add(f"{path} is {invalid if folders.has_text(Path(path)) else 'empty'}", REMEDY)
    return Element("annotation")


def _text(parent: Element, tag: str) -> str:
    return parent.findtext(tag, "").strip()


def _objects(
    root: Element, image_id: coco.Id, path: str | None, shift: int, growth: int, faults: Faults
) -> Iterator[coco.AnnotationRecord]:
    """Each has its class's name as its category id. Boxes are moved back by `shift`, and widened by `growth`."""
    for number, element in enumerate(root.findall("object"), 1):
        place, box = coco.Place(f"object {number} of {path}"), element.find("bndbox")
        corners = [] if box is None else [box.findtext(corner, "") for corner in CORNERS]
        try:
            left, top, right, bottom = map(float, corners)
            sound = left <= right and top <= bottom
        except ValueError:
            sound = False
        if not sound:
            found = f"the xmin, ymin, xmax and ymax {corners}" if corners else "no <bndbox>"
            faults.add(f"{place} has {found}", REMEDY)
        elif not (name := _text(element, "name")):
            faults.add(f"{place} has no <name>", REMEDY)
        else:
            bbox = left - shift, top - shift, right - left + growth, bottom - top + growth
            record = coco.AnnotationRecord(image_id, name, place, bbox)
            record.iscrowd = _text(element, "difficult").lower() in ("1", "1.0", "true")
            if (attributes := element.find("attributes")) is not None:  # CVAT's
                values = {_text(each, "name"): _text(each, "value") for each in attributes}
                record.attributes = msgspec.Raw(msgspec.json.encode(values))
            yield record


def _classes(place: Path, in_use: set) -> list:
    for file in (base / name for base in (place, place.parent) for name in NAME_FILES):
        if file.is_file() and in_use <= set(names := folders.read_lines(file)):
            return list(dict.fromkeys(names))
    return sorted(in_use)
