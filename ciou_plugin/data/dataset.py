"""The one reader of annotations, for training, testing and scoring. It never changes the user's files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from ciou_plugin.data.cache import Facts, ImageCache
from ciou_plugin.data.categories import choose_classes, match_names, plain
from ciou_plugin.data.depth import find_range
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats import coco
from ciou_plugin.data.formats.coco import Id
from ciou_plugin.data.formats.table import format_of
from ciou_plugin.data.groups import group_keys, number_groups
from ciou_plugin.data.images import check_files
from ciou_plugin.data.lvis import Federated, read_federated
from ciou_plugin.data.objects import ObjectReader, Objects, name_annotation
from ciou_plugin.data.records import Image, PixelRange, Source, Storage
from ciou_plugin.errors import UserError

Record = TypeVar("Record", coco.ImageRecord, coco.CategoryRecord)


@dataclass(frozen=True, eq=False)
class Dataset:
    """One split, checked. Images are in the order of their ids."""

    path: Path
    image_ids: tuple[Id, ...]  # the user's own
    files: Sequence[str]  # absolute paths where the images were checked, or else the names in the file
    sizes: np.ndarray  # width and height of each image; 0 where unknown
    classes: tuple[str, ...]
    category_ids: tuple[Id | None, ...]  # the user's own; None for a class that this file does not list
    other_categories: dict[Id, str]  # listed in the file, but not among the classes
    objects: Objects
    names: Sequence[str]  # of the image files, as the annotations give them
    groups: np.ndarray  # a number from 0 up for each image, shared by the frames of a video or the tiles of a slide
    facts: Sequence[Facts | None]  # of each image file that was checked
    federated: Federated | None = None  # in an LVIS file
    label_files: Sequence[str] = ()  # all that were read
    origin: int = 0  # as in `coco.Labels`
    given_range: PixelRange | None = None  # by the user
    training_range: PixelRange | None = None  # in a validation split, that of the training split

    @property
    def labelled(self) -> bool:
        return len(self.objects) > 0

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @cached_property
    def pixel_range(self) -> PixelRange | None:
        """None where no image has over 8 bits."""
        return self.given_range or self.training_range or find_range(each.extremes for each in self.facts if each)

    @cached_property
    def images(self) -> Sequence[Image]:
        stored = [(facts.storage, facts.extremes) if facts else (Storage(), None) for facts in self.facts]
        return [
            Image(Path(file), width, height, *each, self.pixel_range)
            for file, (width, height), each in zip(self.files, self.sizes.tolist(), stored, strict=True)
        ]

    def digests(self, rows: Sequence[int]) -> list[bytes]:
        """Of those image files' bytes. Only files that were not digested as they were checked are read for it."""
        known = {row: each.digest for row in rows if (each := self.facts[row]) and each.digest}
        rest = [row for row in rows if row not in known]
        for row, facts in zip(rest, ImageCache(digests=True).examine([self.files[row] for row in rest]), strict=True):
            if not isinstance(facts, Facts):
                raise UserError(f"{self.files[row]} {facts.cause}: {facts.remedy}.")
            known[row] = facts.digest or b""
        return [known[row] for row in rows]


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
    digests: bool = False,
) -> tuple[Dataset, Faults]:
    """What is sound in a split, and the faults of the rest.

    `classes` fixes the label order, matched by name. `masks=None` only advises on masks. `unlabelled` also accepts a
    split with no annotations. With `digests`, one reading of each image also serves a later `fingerprint`.
    """
    faults, cache, file_format = Faults(source.annotations), ImageCache(digests), format_of(source.annotations)
    file, folder, label_files, origin = file_format.read(source, cache, faults)
    images, categories = _by_id(file.images, "image", faults), _by_id(file.categories, "category", faults)
    image = _follow(file.annotations, "image_id", images, faults)
    category = _follow(file.annotations, "category_id", categories, faults)
    if not images and unlabelled:
        faults.add("there are no images", "use a split that lists some")

    counts = np.bincount(category[category >= 0], minlength=len(categories))
    chosen = choose_classes(categories, counts, classes, faults)
    labels = np.append(chosen.labels, -1)[category]
    others = {record.id: plain(record.name) for record, at in zip(categories, chosen.labels, strict=True) if at < 0}

    ids, sizes = tuple(record.id for record in images), _sizes(images, faults)
    names = [record.file_name or record.coco_url or "" for record in images]
    files, facts = names, cast(list[Facts | None], [None] * len(names))
    if check_images or file_format.NEEDS_IMAGES:
        files, facts = check_files(replace(source, images=folder), ids, names, sizes, cache, faults)
    if not file.annotations and not unlabelled and not faults.fatal:
        faults.add("there are no annotations", file_format.IF_EMPTY)
    reader = ObjectReader(file.annotations, image, labels, sizes, file.box_format, faults)
    objects = reader.read(bool(masks))
    if masks is None:
        reader.advise_on_masks()
    if file.annotations and not len(objects) and not faults.fatal:
        faults.add("every object is empty or outside its image", "export the annotations again")
    # Tracking data sets give their still images the video id -1.
    videos = number_groups(None if record.video_id in (None, -1, "") else str(record.video_id) for record in images)
    dataset = Dataset(
        path=source.annotations,
        image_ids=ids,
        files=files,
        sizes=sizes,
        classes=chosen.names,
        category_ids=chosen.ids,
        other_categories=others,
        objects=objects,
        names=names,
        groups=videos,
        facts=facts,
        federated=read_federated(images, categories, chosen.ids),
        label_files=label_files,
        origin=origin,
    )
    return with_groups(dataset, source.group_pattern), faults


def with_groups(dataset: Dataset, pattern: str | None) -> Dataset:
    """Grouped by the part of the file names that `pattern` finds, if there is one, in place of `video_id`."""
    return dataset if pattern is None else replace(dataset, groups=number_groups(group_keys(dataset.names, pattern)))


def with_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """With labels that index `classes`, among which every class that has objects must find its name."""
    positions = match_names(dataset.classes, classes)
    own = list(zip(positions, dataset.category_ids, dataset.classes, strict=True))
    ids = {position: id_ for position, id_, _ in own}
    dropped = {id_: name for position, id_, name in own if position is None and id_ is not None}
    labels = np.array([-1 if position is None else position for position in positions], np.int64)
    return replace(
        dataset,
        federated=dataset.federated and dataset.federated.relabelled(labels, len(classes)),
        classes=tuple(classes),
        category_ids=tuple(map(ids.get, range(len(classes)))),
        other_categories=dataset.other_categories | dropped,
        objects=dataset.objects.relabelled(labels),
    )


def _by_id(records: list[Record], noun: str, faults: Faults) -> list[Record]:
    """Sorted by id. A record that is repeated exactly, as when files are merged, counts once."""
    unique: dict[Id, Record] = {}
    clashes = [record.id for record in records if unique.setdefault(record.id, record) != record]
    remedy = f"give each {noun} an id of its own, also in the annotations that refer to it"
    faults.add_each(clashes, lambda identifier: f"the {noun} id {identifier!r} is used twice", remedy)
    return sorted(unique.values(), key=lambda record: coco.id_order(record.id))


def _follow(annotations: list[coco.AnnotationRecord], field: str, targets: list[Record], faults: Faults) -> np.ndarray:
    """For each annotation, the position of the record that its `field` refers to, or -1."""
    references = list(map(attrgetter(field), annotations))
    positions = coco.look_up(references, {record.id: at for at, record in enumerate(targets)})
    noun = field.removesuffix("_id")
    faults.add_each(
        positions < 0,
        lambda row: f"{name_annotation(annotations, row)} has the {noun} id {references[row]!r}, which no {noun} has",
        f"add that {noun} to the file, or remove the annotation",
    )
    return positions


def _sizes(images: list[coco.ImageRecord], faults: Faults) -> np.ndarray:
    sizes = np.array([(record.width or 0, record.height or 0) for record in images], np.float64).reshape(-1, 2)
    faults.add_each(
        too_large := ~(sizes <= coco.MAX_IMAGE_SIDE).all(axis=1),
        lambda row: f"image {images[row].id!r} is given as {sizes[row, 0]:g} x {sizes[row, 1]:g}",
        f"cut it into tiles, as the limit is {coco.MAX_IMAGE_SIDE:,} pixels a side",
    )
    sizes[too_large | (sizes < 1).any(axis=1)] = 0
    return sizes.round().astype(np.int64)
