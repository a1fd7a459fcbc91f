"""What must hold between a training split and a validation split."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ciou_plugin.data.categories import listed, match_names
from ciou_plugin.data.dataset import Dataset, group_keys, number_groups, read_dataset, with_classes
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.objects import Objects
from ciou_plugin.data.records import PixelRange, Source
from ciou_plugin.errors import UserError


def compare_splits(train: Dataset, val: Dataset, source: Source) -> Faults:
    """`source` is that of `val`.

    Unless the user named it, training images in it are fatal, but for a few copies, which most real data sets have.
    """
    faults = Faults(val.path)
    positions = match_names(val.classes, train.classes)
    if unknown := [val.classes[label] for label in np.unique(val.objects.labels) if positions[label] is None]:
        faults.add(
            f"there are objects of the classes {listed(unknown)}, which {train.path} does not list",
            "spell each class alike in both files, or add it to that file's categories",
        )
    originals = dict(zip(train.digests, train.files, strict=True))
    twins = {row: originals[digest] for row, digest in enumerate(val.digests) if digest and digest in originals}
    same_files = not set(train.files).isdisjoint(val.files)
    fatal = source.guessed and (same_files or len(twins) > max(1, 0.05 * len(val.files)))
    remedy = "remove it from one of the splits, or accept this by naming the file with `val_annotations`"
    for row, original in twins.items():
        same = f"image {val.image_ids[row]!r} is the same picture as the training image {original}"
        faults.add(same, remedy if fatal else "AP will be higher than on new images", fatal=fatal)
    if pattern := source.group_pattern:
        trained = dict(zip(group_keys(train.names, pattern), train.names, strict=True))
        remedy = "AP will be higher than on new groups, unless you split the data with `ciou data split --group-by`"
        for name, key in zip(val.names, group_keys(val.names, pattern), strict=True):
            if key and key in trained:
                faults.add(f"{name!r} is in one group with the training image {trained[key]!r}", remedy, fatal=False)
    return faults


def read_splits(
    train: Sequence[Source], val: Source, *, pixel_range: PixelRange | None = None, **options: Any
) -> tuple[Dataset, Dataset]:
    """The two splits with the same classes in the same order, whatever ids each file gives them.

    Several training sources become one data set. Its range of pixel values serves both splits.
    `options` are those of `read_dataset`.
    """
    training = _join([read_dataset(source, **options) for source in train])
    validation = read_dataset(val, **options)
    compare_splits(training, validation, val).report()
    if pixel_range and not training.pixel_range and not validation.pixel_range:
        raise UserError("`pixel_range` has no effect, as no image has over 8 bits: drop it.")
    training = replace(training, given_range=pixel_range)
    return training, replace(with_classes(validation, training.classes), training_range=training.pixel_range)


def _join(parts: Sequence[Dataset]) -> Dataset:
    """Classes are matched by name. Images and categories are numbered anew, as the parts' own ids may clash."""
    if len(parts) == 1:
        return parts[0]
    classes: list[str] = []
    for part in parts:
        known = match_names(part.classes, classes)
        classes += [name for name, at in zip(part.classes, known, strict=True) if at is None]
    objects = [with_classes(part, classes).objects for part in parts]
    starts = np.cumsum([0, *(len(part.image_ids) for part in parts)])
    columns = "labels", "boxes", "areas", "crowd", "stated"
    return Dataset(
        path=parts[0].path,
        image_ids=tuple(range(1, starts[-1] + 1)),
        files=[file for part in parts for file in part.files],
        sizes=np.concatenate([part.sizes for part in parts]),
        classes=tuple(classes),
        category_ids=tuple(range(1, len(classes) + 1)),
        objects=Objects(
            np.concatenate([each.image + start for each, start in zip(objects, starts, strict=False)]),
            masks=None if objects[0].masks is None else [mask for each in objects for mask in each.masks or ()],
            **{name: np.concatenate([getattr(each, name) for each in objects]) for name in columns},
        ),
        names=[name for part in parts for name in part.names],
        facts=[facts for part in parts for facts in part.facts],
        groups=number_groups((at, group) for at, part in enumerate(parts) for group in part.groups.tolist()),
    )
