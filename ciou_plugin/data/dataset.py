"""The one reader of annotations, for training, testing and scoring. It never changes the user's files."""

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ciou_plugin.data.cache import UNKNOWN, Facts, ImageCache
from ciou_plugin.data.categories import choose_classes, match_names
from ciou_plugin.data.depth import find_range
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco, format_of, yolo
from ciou_plugin.data.images import check_files
from ciou_plugin.data.objects import ObjectReader, Objects, name_annotation
from ciou_plugin.data.records import Image, PixelRange, Source
from ciou_plugin.errors import UserError, as_user_error

Record = TypeVar("Record", coco.ImageRecord, coco.CategoryRecord)
COCO_CAP, LVIS_CAP = 100, 300
GROUP_EXAMPLE = "such as '(.*)_' for the part before the last underscore"


class Federated(NamedTuple):
    """What an LVIS file says beside its objects. The arrays have a row [image's position, label] for each case."""

    negative: np.ndarray  # the class is known to be absent from the image
    not_exhaustive: np.ndarray  # not every object of the class is labelled in the image
    frequency: tuple[str, ...]  # for each class: "r", "c", "f", or "" where the file does not say


@dataclass(frozen=True, eq=False)
class Dataset:
    """One split, checked. Images are in the order of their ids."""

    path: Path
    image_ids: tuple[coco.Id, ...]  # the user's own
    names: Sequence[str]  # of the image files, as the annotations give them
    files: Sequence[str]  # absolute paths where the images were checked, or else their names
    facts: Sequence[Facts]  # of each image file
    sizes: np.ndarray  # width and height of each image; 0 where unknown
    groups: np.ndarray  # a number for each image, shared by the frames of a video or the tiles of a slide
    classes: tuple[str, ...]
    category_ids: tuple[coco.Id | None, ...]  # the user's own; None for a class that this file does not list
    objects: Objects
    categories: Sequence[coco.CategoryRecord] = ()  # all that the file lists, also those that are no class
    lvis_images: Sequence[coco.ImageRecord] = ()  # the images' records, if the file is LVIS's
    label_files: Sequence[str] = ()  # all that were read
    given_cap: int | None = None  # by the user
    given_range: PixelRange | None = None  # likewise
    training_range: PixelRange | None = None  # in a validation split, that of the training split

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def digests(self) -> list[bytes]:
        """Of each image file's bytes. Empty for one that was not checked, or is not sound."""
        return [facts.digest for facts in self.facts]

    @cached_property
    def pixel_range(self) -> PixelRange | None:
        """None where no image has over 8 bits."""
        return self.given_range or self.training_range or find_range(each.extremes for each in self.facts)

    @cached_property
    def max_dets(self) -> int:
        """How many detections an image may have: by default COCO's 100, unless an image holds more objects.

        Then it is twice the most objects, rounded up to a hundred, which leaves room for false detections.
        LVIS has a cap of its own.
        """
        most = np.bincount(self.objects.image[~self.objects.crowd]).max(initial=0)
        usual = COCO_CAP if most <= COCO_CAP else math.ceil(2 * most / 100) * 100
        return self.given_cap or (LVIS_CAP if self.lvis_images else usual)

    @cached_property
    def images(self) -> Sequence[Image]:
        return [
            Image(Path(file), width, height, facts.storage, facts.extremes, self.pixel_range)
            for file, (width, height), facts in zip(self.files, self.sizes.tolist(), self.facts, strict=True)
        ]

    @cached_property
    def federated(self) -> Federated | None:
        """None unless the file is LVIS's."""
        if not self.lvis_images:
            return None
        labels = {id_: label for label, id_ in enumerate(self.category_ids) if id_ is not None}

        def pairs(field: str) -> np.ndarray:
            lists = [getattr(record, field) or () for record in self.lvis_images]
            found = coco.look_up([id_ for each in lists for id_ in each], labels)
            return np.column_stack([np.repeat(range(len(lists)), list(map(len, lists))), found])[found >= 0]

        stated: dict = {each.id: each.frequency for each in self.categories if each.frequency in ("r", "c", "f")}
        frequency = tuple(stated.get(id_, "") for id_ in self.category_ids)
        return Federated(pairs("neg_category_ids"), pairs("not_exhaustive_category_ids"), frequency)

    def as_coco(self, image_ids: Sequence, category_ids: Sequence) -> dict[str, Any]:
        """The contents of a COCO file in which the images and the classes have these ids."""
        objects = self.objects
        ids = np.array(image_ids, object)[objects.image], np.array(category_ids, object)[objects.labels]
        columns = *ids, objects.boxes, objects.areas, objects.crowd.astype(int)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        annotations = [
            {"id": number, "image_id": image, "category_id": category, "bbox": box, "area": area, "iscrowd": crowd}
            for number, (image, category, box, area, crowd) in enumerate(rows, 1)
        ]
        for annotation, mask in zip(annotations, objects.masks or (), strict=False):
            if mask:
                annotation["segmentation"] = mask
        images = [
            {"id": id_, "file_name": file, "width": width, "height": height}
            for id_, file, (width, height) in zip(image_ids, self.files, self.sizes.tolist(), strict=True)
        ]
        categories = [{"id": id_, "name": name} for id_, name in zip(category_ids, self.classes, strict=True)]
        return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def read_dataset(source: Source, **options: Any) -> Dataset:
    """Read one split with the options of `inspect`, or raise UserError at its first fault."""
    dataset, faults = inspect(source, **options)
    faults.report()
    return dataset


def inspect(
    source: Source,
    *,
    classes: Sequence[str] | None = None,
    masks: bool | None = False,
    check_images: bool = True,
    unlabelled: bool = False,
) -> tuple[Dataset, Faults]:
    """What is sound in a split, and the faults of the rest.

    Args:
        classes: Fixes the label order, matched by name.
        masks: Whether to read the masks. None reads those that there are, and only notes their faults.
        check_images: Read each image file whole, unless the cache knows it. A fingerprint needs this.
        unlabelled: Also accept a split with no annotations.
    """
    faults, cache, reader = Faults(source.annotations), ImageCache(check_images), format_of(source.annotations)
    split = reader.read(source, cache, faults)
    file = split.contents
    images, categories = _by_id(file.images, "image", faults), _by_id(file.categories, "category", faults)
    image = _follow(file.annotations, "image", images, faults)
    category = _follow(file.annotations, "category", categories, faults)
    if not images and unlabelled:
        faults.add("there are no images", "use a split that lists some")

    used = {categories[at].id for at in set(category.tolist()) - {-1}}
    classes, category_ids = choose_classes(categories, used, classes, faults)
    label_of = {id_: label for label, id_ in enumerate(category_ids)}
    labels = np.array([*(label_of.get(record.id, -1) for record in categories), -1])[category]

    ids, sizes = tuple(record.id for record in images), _sizes(images, faults)
    names = [record.file_name or record.coco_url or "" for record in images]
    files, facts = names, [UNKNOWN] * len(names)
    if check_images or reader is yolo:  # YOLO's boxes are fractions of the images' sizes
        files, facts = check_files(split.images, ids, names, sizes, cache, faults)
    if not file.annotations and not unlabelled and not faults.fatal:
        faults.add("there are no annotations", reader.IF_EMPTY)
    objects = ObjectReader(split, image, labels, sizes, faults).read(masks)
    # Tracking data sets give their still images the video id -1.
    videos = (None if each.video_id in (None, -1, "") else str(each.video_id) for each in images)
    pattern = source.group_pattern
    groups = number_groups(videos if pattern is None else group_keys(names, pattern))
    dataset = Dataset(
        source.annotations,
        ids,
        names,
        files,
        facts,
        sizes,
        groups,
        classes,
        category_ids,
        objects,
        categories,
        lvis_images=images if any(record.neg_category_ids is not None for record in images) else (),
        label_files=split.files,
        given_cap=source.max_dets,
    )
    return dataset, faults


def number_groups(keys: Iterable[Hashable | None]) -> np.ndarray:
    """A number from 0 up for each key, shared by equal keys. Each None is a group of its own."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(object() if key is None else key, len(numbers)) for key in keys], np.int64)


def group_keys(names: Sequence[str], pattern: str) -> list[Hashable | None]:
    """What the regular expression finds in each file name: its bracketed parts, or else the whole match."""
    with as_user_error(f"`group_by` {pattern!r} is no regular expression", f"write one, {GROUP_EXAMPLE}"):
        search = re.compile(pattern).search
    matches = (search(name.replace("\\", "/")) for name in names)
    keys: list[Hashable | None] = [(found.groups() or found[0]) if found and found[0] else None for found in matches]
    if names and not any(keys):
        raise UserError(
            f"`group_by` {pattern!r} matches no file name, such as {names[0]!r}: "
            f"write a regular expression for the part that a group's names share, {GROUP_EXAMPLE}."
        )
    return keys


def with_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """With labels that index `classes`, among which every class that has objects must find its name."""
    positions = match_names(dataset.classes, classes)
    ids = dict(zip(positions, dataset.category_ids, strict=True))
    objects = dataset.objects.relabelled(np.array([-1 if at is None else at for at in positions], int))
    category_ids = tuple(map(ids.get, range(len(classes))))
    return replace(dataset, classes=tuple(classes), category_ids=category_ids, objects=objects)


def _by_id(records: list[Record], noun: str, faults: Faults) -> list[Record]:
    """Sorted by id. A record that is repeated exactly, as when files are merged, counts once."""
    unique: dict[coco.Id, Record] = {}
    clashes = [record.id for record in records if unique.setdefault(record.id, record) != record]
    remedy = f"give each {noun} an id of its own, also in the annotations that refer to it"
    faults.add_each(clashes, lambda identifier: f"the {noun} id {identifier!r} is used twice", remedy)
    # Numbers come before text. COCO's scoring breaks ties between scores in this order of the images.
    ids = {id_: coco.canonical(id_) for id_ in unique}
    return sorted(unique.values(), key=lambda record: (isinstance(ids[record.id], str), ids[record.id]))


def _follow(annotations: list[coco.AnnotationRecord], noun: str, targets: list[Record], faults: Faults) -> np.ndarray:
    """For each annotation, the position of the "image" or "category" that it refers to, or -1."""
    references = list(map(attrgetter(noun + "_id"), annotations))
    positions = coco.look_up(references, {record.id: at for at, record in enumerate(targets)})
    faults.add_each(
        positions < 0,
        lambda row: f"{name_annotation(annotations, row)} has the {noun} id {references[row]!r}, which no {noun} has",
        f"add that {noun} to the file, or remove the annotation",
    )
    return positions


def _sizes(images: list[coco.ImageRecord], faults: Faults) -> np.ndarray:
    sizes = np.array([(record.width or 0, record.height or 0) for record in images], float).reshape(-1, 2)
    too_large = ~(sizes <= coco.MAX_IMAGE_SIDE).all(axis=1)
    remedy = f"cut it into tiles, as the limit is {coco.MAX_IMAGE_SIDE:,} pixels a side"
    for row in np.flatnonzero(too_large):
        faults.add(f"image {images[row].id!r} is given as {sizes[row, 0]:g} x {sizes[row, 1]:g}", remedy)
    sizes[too_large | (sizes < 1).any(axis=1)] = 0
    return sizes.round().astype(np.int64)
