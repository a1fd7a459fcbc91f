"""A survey of a whole data folder: every fault of every split, and the number of objects in each class."""

import os
from pathlib import Path

import msgspec
import numpy as np

from ciou_plugin.data.dataset import Dataset, inspect
from ciou_plugin.data.faults import Fault
from ciou_plugin.data.formats import coco, folders, voc, yolo
from ciou_plugin.data.layout import DataSpec, annotation_files, find_split
from ciou_plugin.data.records import Source
from ciou_plugin.data.splits import compare_splits
from ciou_plugin.errors import UserError

LABEL_FILES = {".txt": yolo.CONTENTS, ".xml": voc.CONTENTS, ".json": coco.CONTENTS}


class Contents:
    """What is sound in one split: "train", "val", "test" or "all". The attributes are keys of `--json`."""

    def __init__(self, split: str, dataset: Dataset) -> None:
        objects = dataset.objects
        counts = np.bincount(objects.labels, minlength=len(dataset.classes)).tolist()
        self.split = split
        self.file = dataset.path
        self.images = len(dataset.image_ids)
        self.empty_images = self.images - len(np.unique(objects.image))
        self.objects = len(objects)
        self.crowds = int(objects.crowd.sum())
        self.classes = dict(zip(dataset.classes, counts, strict=True))
        self.image_folders = sorted(set(map(os.path.dirname, dataset.files)))
        self.label_folders = sorted(set(map(os.path.dirname, dataset.label_files)))
        self.pixel_range = dataset.pixel_range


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
    if spec.folder and not (spec.train_annotations and spec.val_annotations):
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
    used: set[str] = set()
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
            report.splits.append(Contents(split, read[split]))
            used.update(map(os.path.realpath, read[split].label_files))
            for fault in faults.found:
                if unused and fault.fatal:
                    report.unused.append(str(fault))
                else:
                    report.faults.append(fault)
    if not report.advice and not report.unreadable:
        report.faults += compare_splits(read["train"], read["val"], chosen["val"]).found
    if spec.folder:
        folder = spec.folder if spec.folder.is_dir() else spec.folder.parent
        for path in map(folder.joinpath, folders.files_below(folder, tuple(LABEL_FILES))):
            contents = LABEL_FILES[path.suffix.lower()]
            if os.path.realpath(path) not in used and contents.search(folders.beginning(path)):
                report.unread_labels.append(str(path))
    return report
