"""What must hold between a training split and a validation split."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ciou_plugin.data.categories import listed
from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.records import Source


def compare_splits(train: Dataset, val: Dataset, *, strict: bool) -> Faults:
    """Training images in `val` are fatal if `strict`, unless they are a few copies, which most real data sets have."""
    faults = Faults(val.path)
    in_use = [val.classes[label] for label in np.unique(val.objects.labels)]
    if unknown := sorted(set(in_use) - set(train.classes)):
        faults.add(
            f"there are objects of the classes {listed(unknown)}, which {train.path} does not list",
            "spell each class alike in both files, or add it to that file's categories",
        )
    twins = _twins([image.path for image in train.images], [image.path for image in val.images])
    same_files = any(twin == val.images[row].path for row, twin in twins.items())
    fatal = strict and (same_files or len(twins) > max(1, 0.05 * len(val.images)))
    remedy = "remove it from one of the splits, or accept this by naming the file with --val-annotations"
    faults.add_each(
        list(twins),
        lambda row: f"image {val.image_ids[row]!r} is the same picture as the training image {twins[row]}",
        remedy if fatal else "AP will be higher than on new images",
        fatal=fatal,
    )
    return faults


def _twins(train: list[Path], val: list[Path]) -> dict[int, Path]:
    """For positions in `val`, a training file with the same bytes. Only files of equal length are read."""
    train_lengths, val_lengths = _lengths(train), _lengths(val)
    common = set(train_lengths.values()) & set(val_lengths.values())
    originals = {digest(path): path for path, length in train_lengths.items() if length in common}
    return {
        row: twin
        for row, path in enumerate(val)
        if val_lengths.get(path) in common and (twin := path if path in train_lengths else originals.get(digest(path)))
    }


def _lengths(paths: Iterable[Path]) -> dict[Path, int]:
    """An image that is missing or cannot be opened is a fault of its own."""
    readable = (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))  # noqa: PTH113
    return {path: path.stat().st_size for path in readable}


def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def read_splits(
    train: Source, val: Source, *, classes: Sequence[str] | None = None, masks: bool = False
) -> tuple[Dataset, Dataset]:
    """The two splits with the same classes in the same order, whatever ids each file gives them."""
    training = read_dataset(train, classes=classes, masks=masks)
    validation = read_dataset(val, classes=classes, masks=masks)
    compare_splits(training, validation, strict=val.guessed).report()
    return training, _with_classes(validation, training.classes)


def _with_classes(dataset: Dataset, classes: tuple[str, ...]) -> Dataset:
    """`classes` must hold every class that has objects."""
    ids, positions = (
        dict(zip(dataset.classes, dataset.category_ids, strict=True)),
        {n: i for i, n in enumerate(classes)},
    )
    labels = np.array([positions.get(name, -1) for name in dataset.classes])[dataset.objects.labels]
    dropped = {id_: name for name, id_ in ids.items() if name not in positions and id_ is not None}
    return replace(
        dataset,
        classes=classes,
        category_ids=tuple(map(ids.get, classes)),
        other_categories=dataset.other_categories | dropped,
        objects=replace(dataset.objects, labels=labels),
    )
