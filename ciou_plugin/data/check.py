"""A survey of a whole data folder: every fault of every split, and the number of objects in each class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from ciou_plugin.data.dataset import Dataset, inspect
from ciou_plugin.data.faults import Fault
from ciou_plugin.data.formats import coco, folders, voc, yolo
from ciou_plugin.data.layout import DataSpec, annotation_files, find_split
from ciou_plugin.data.records import PixelRange, Source
from ciou_plugin.data.splits import compare_splits
from ciou_plugin.errors import UserError


class Contents(msgspec.Struct, frozen=True):
    """What is sound in one annotation file."""

    split: str  # "train", "val", "test" or "all"
    file: Path
    images: int
    empty_images: int
    objects: int
    crowds: int
    classes: dict[str, int]
    image_folders: list[str]
    label_folders: list[str]
    pixel_range: PixelRange | None  # of its images of over 8 bits


class Survey(msgspec.Struct):
    splits: list[Contents] = []
    faults: list[Fault] = []
    unreadable: list[str] = []  # a sentence for each file that cannot be read at all
    advice: list[str] = []  # what training on this folder would ask for
    unused: list[str] = []  # what would stop a run in files that no run reads unasked
    unread_labels: list[str] = []  # label files that belong to none of the splits

    @property
    def ok(self) -> bool:
        return not self.unreadable and not any(fault.fatal for fault in self.faults)


def survey(spec: DataSpec) -> Survey:
    report = Survey()
    files: dict[str, list[Path]] = {}
    if spec.folder is not None and not (spec.train_annotations and spec.val_annotations):
        files = annotation_files(spec.folder)
        if len(files) > 1:
            files.pop("all", None)  # beside named splits, these are seldom annotations
    chosen: dict[str, Source] = {}
    for split in ("train", "val"):
        try:
            chosen[split] = find_split(spec, split)
        except UserError as error:
            if getattr(spec, f"{split}_annotations") or getattr(spec, f"{split}_images"):
                raise
            report.advice.append(str(error))
    if not files and not chosen:
        raise UserError("There is nothing to check: name a folder, or a file with `train_annotations`.")

    read: dict[str, Dataset] = {}
    used: list[str] = []
    taken = [source.annotations.resolve() for source in chosen.values()]
    for split in ("train", "val", "test", "all"):
        others = [path for path in files.get(split, ()) if path.resolve() not in taken]
        unused = split not in chosen and not report.advice  # a run reads the two chosen files only
        for source in [chosen[split]] if split in chosen else map(Source, others):
            try:
                read[split], faults = inspect(source, masks=None)
            except UserError as error:
                (report.unused if unused else report.unreadable).append(str(error))
                continue
            report.splits.append(_contents(split, read[split]))
            used += read[split].label_files
            if unused:
                report.unused += [str(fault) for fault in faults.found if fault.fatal]
            report.faults += [fault for fault in faults.found if not (unused and fault.fatal)]
    if not report.advice and not report.unreadable:
        report.faults += compare_splits(read["train"], read["val"], chosen["val"]).found
    if spec.folder is not None:
        report.unread_labels = list(_unread(spec.folder if spec.folder.is_dir() else spec.folder.parent, used))
    return report


def _contents(split: str, dataset: Dataset) -> Contents:
    objects, images = dataset.objects, len(dataset.image_ids)
    counts = np.bincount(objects.labels, minlength=len(dataset.classes)).tolist()
    return Contents(
        split,
        dataset.path,
        images,
        empty_images=images - len(np.unique(objects.image)),
        objects=len(objects),
        crowds=int(objects.crowd.sum()),
        classes=dict(zip(dataset.classes, counts, strict=True)),
        image_folders=sorted(set(map(os.path.dirname, dataset.files))),
        label_folders=sorted(set(map(os.path.dirname, dataset.label_files))),
        pixel_range=dataset.pixel_range,
    )


def _unread(folder: Path, used: Sequence[str]) -> Iterator[str]:
    known = set(map(os.path.realpath, used))
    contents = {".txt": yolo.CONTENTS, ".xml": voc.CONTENTS, ".json": coco.CONTENTS}
    for name in folders.files_below(folder, tuple(contents)):
        path = folder / name
        if os.path.realpath(path) not in known and contents[path.suffix.lower()].search(folders.beginning(path)):
            yield str(path)
