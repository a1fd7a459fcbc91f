"""What must hold between a training split and a validation split."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ciou_plugin.data.categories import listed, match_names
from ciou_plugin.data.dataset import Dataset, read_dataset, with_classes
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.groups import group_keys, number_groups
from ciou_plugin.data.objects import Objects
from ciou_plugin.data.records import Source


def compare_splits(train: Dataset, val: Dataset, *, strict: bool, group_pattern: str | None = None) -> Faults:
    """Training images in `val` are fatal if `strict`, unless they are a few copies, which most real data sets have."""
    faults = Faults(val.path)
    positions = match_names(val.classes, train.classes)
    if unknown := [val.classes[label] for label in np.unique(val.objects.labels) if positions[label] is None]:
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
    if group_pattern is not None:
        trained = dict(zip(group_keys(train.names, group_pattern), train.names, strict=True))
        keys = group_keys(val.names, group_pattern)
        faults.add_each(
            [row for row, key in enumerate(keys) if key is not None and key in trained],
            lambda row: f"{val.names[row]!r} is in one group with the training image {trained[keys[row]]!r}",
            "AP will be higher than on new groups, unless you split the data with `ciou data split --group-by`",
            fatal=False,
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
    train: Source | Sequence[Source], val: Source, *, classes: Sequence[str] | None = None, masks: bool = False
) -> tuple[Dataset, Dataset]:
    """The two splits with the same classes in the same order, whatever ids each file gives them.

    Several training sources become one data set.
    """
    sources = [train] if isinstance(train, Source) else train
    training = _join([read_dataset(source, classes=classes, masks=masks) for source in sources])
    validation = read_dataset(val, classes=classes, masks=masks)
    compare_splits(training, validation, strict=val.guessed, group_pattern=val.group_pattern).report()
    return training, with_classes(validation, training.classes)


def _join(parts: Sequence[Dataset]) -> Dataset:
    """Classes are matched by name. Images and categories are numbered anew, as the parts' own ids may clash."""
    if len(parts) == 1:
        return parts[0]
    classes: list[str] = []
    for part in parts:
        classes += [
            name for name, at in zip(part.classes, match_names(part.classes, classes), strict=True) if at is None
        ]
    objects = [with_classes(part, classes).objects for part in parts]
    starts = np.cumsum([0, *(len(part.image_ids) for part in parts)])
    return Dataset(
        path=parts[0].path,
        image_ids=tuple(range(1, starts[-1] + 1)),
        files=[file for part in parts for file in part.files],
        sizes=np.concatenate([part.sizes for part in parts]),
        classes=tuple(classes),
        category_ids=tuple(range(1, len(classes) + 1)),
        other_categories={},
        objects=Objects(
            np.concatenate([each.image + start for each, start in zip(objects, starts, strict=False)]),
            np.concatenate([each.labels for each in objects]),
            np.concatenate([each.boxes for each in objects]),
            np.concatenate([each.areas for each in objects]),
            np.concatenate([each.crowd for each in objects]),
            None if objects[0].masks is None else [mask for each in objects for mask in each.masks or ()],
        ),
        names=[name for part in parts for name in part.names],
        groups=number_groups((at, group) for at, part in enumerate(parts) for group in part.groups.tolist()),
    )
