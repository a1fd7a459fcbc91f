"""The data of a run: those that the caller names, or else the config's own."""

import os
from collections.abc import Sequence
from pathlib import Path

from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.depth import checked_range
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import PixelRange, Source
from ciou_plugin.data.splits import read_splits
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.config import Config, PathLike
from ciou_plugin.ops.checks import check_counts
from ciou_plugin.progress import note


def as_path(name: PathLike | None) -> Path | None:
    return None if name is None else Path(name).expanduser()


def data_spec(
    data: PathLike | None,
    group_by: str | None = None,
    pixel_range: PixelRange | None = None,
    max_dets: int | None = None,
    **files: PathLike | None,
) -> DataSpec:
    """`files` are fields of `DataSpec`, such as `val_annotations`."""
    check_counts(max_dets=max_dets)
    paths = {name: as_path(path) for name, path in files.items()}
    pixel_range = checked_range(pixel_range)
    return DataSpec(as_path(data), group_pattern=group_by, pixel_range=pixel_range, max_dets=max_dets, **paths)


def load_splits(config: Config, spec: DataSpec, split: str = "val") -> tuple[Dataset, Dataset]:
    """The checked data to train on and to score. The config's classes go with the config's training data."""
    own, is_named = config.summary, spec.folder or spec.train_annotations
    train = [find_split(spec, "train")] if is_named else _own(config, spec, own.train, spec.train_images, "train")
    is_own = split == "val" and not spec.names_val
    [val] = _own(config, spec, [own.val], spec.val_images, "score") if is_own else [find_split(spec, split)]
    if spec.pixel_range and own.raw_pixels:
        raise UserError("`pixel_range` has no effect, as the config asks for each file's own values: drop it.")
    masks = own.trains_on_masks or "segm" in own.iou_types
    training, validation = read_splits(
        train, val, classes=None if is_named else own.classes, masks=masks, pixel_range=spec.pixel_range
    )
    return note_read(training), note_read(validation)


def load_val(config: Config, spec: DataSpec, split: str = "val", unlabelled: bool = False) -> Dataset:
    """The split to score. As in the hosts' own tests, a config's test data come before its validation data."""
    own, masks = config.summary, "segm" in config.summary.iou_types
    if spec.names_val or split == "train":
        return note_read(read_dataset(find_split(spec, split), masks=masks, unlabelled=unlabelled))
    if split != "val" and own.test in (None, own.val):
        raise UserError(f"{config.path.name} names no {split} split beside its validation data: pass `data`.")
    [source] = _own(config, spec, [own.test or own.val], spec.val_images, "score")
    return read_dataset(source, classes=own.classes, masks=masks, unlabelled=unlabelled)


def note_read(dataset: Dataset) -> Dataset:
    """Say what was read from where, and return it."""
    folder = os.path.commonprefix(dataset.files).rpartition("/")[0]
    note(f"{dataset.path}: {len(dataset.objects):,} objects in {len(dataset.files):,} images from {folder}")
    return dataset


def _own(config: Config, spec: DataSpec, own: Sequence[Source | None], images: Path | None, verb: str) -> list[Source]:
    name, sources = config.path.name, list(filter(None, own))
    if not sources:
        raise UserError(f"{name} names no COCO files to {verb} on, or reads them in a way of its own: pass `data`.")
    for source in sources:
        if not source.annotations.is_file():
            raise UserError(
                f"{name} expects {source.annotations}, which does not exist: "
                "pass `data`, or get COCO with `ciou data download`."
            )
    return [spec.source(each.annotations, images or each.images) for each in sources]
