"""Checking a data set's image files against their records."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ciou_plugin.data.cache import Facts, ImageCache
from ciou_plugin.data.depth import find_range
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.file_names import find_files
from ciou_plugin.data.formats.coco import Id
from ciou_plugin.data.records import Image, Source
from ciou_plugin.errors import UserError


def check_files(
    source: Source, ids: Sequence[Id], names: Sequence[str], sizes: np.ndarray, cache: ImageCache, faults: Faults
) -> tuple[list[str], list[Facts | None]]:
    """The path of each image, and its facts if it is sound. Sizes that the annotations leave at 0 are filled in."""
    folder, paths, doubtful = find_files(source, names)

    def image(row: int) -> str:
        return f"image {ids[row]!r} ({names[row]!r})"

    examined = iter(cache.examine([path for path in paths if path]))
    facts: list[Facts | None] = [None] * len(paths)
    missing, resized, turned, shared, stacks, turns = [], [], [], [], [], []
    unreadable: dict[str, list[str]] = defaultdict(list)
    first_user: dict[str, int] = {}
    for row, (path, stated) in enumerate(zip(paths, sizes.tolist(), strict=True)):
        if path is None:
            missing.append(
                f"{image(row)} is not in {folder}" if names[row] else f'image {ids[row]!r} has no "file_name"'
            )
            continue
        if names[other := first_user.setdefault(path, row)] != names[row]:
            shared.append(f"{image(row)} and {image(other)} both lead to {path}")
        if not isinstance(found := next(examined), Facts):
            unreadable[found.remedy].append(f"{image(row)} {found.cause}")
            continue
        facts[row], size = found, [found.width, found.height]
        if found.storage.stack:
            stacks.append(f"{image(row)} has several pages")
        if stated == size and found.storage.orientation > 1:
            turns.append((row, found.storage.orientation > 4 and size[0] != size[1]))
        if not stated[0]:
            sizes[row] = size
        elif stated != size:
            said = f"{image(row)} is given as {stated[0]} x {stated[1]} but is {size[0]} x {size[1]}"
            if found.storage.orientation > 4 and stated == size[::-1]:
                turned.append(f"{said} after its EXIF rotation")
            else:
                resized.append(said)
    faults.add_each(missing, str, "put it there, or name the folder with `train_images` or `val_images`")
    faults.add_each(shared, str, "restore the folders that the names refer to")
    faults.add_each(
        doubtful,
        lambda row: f"{image(row)} is not in {folder}, and {paths[row]} may be another picture",
        "restore the folder that the name refers to, or correct the name",
    )
    for remedy, cases in unreadable.items():
        faults.add_each(cases, str, remedy)
    faults.add_each(resized, str, "use the images that were annotated, or correct the size and the boxes")
    faults.add_each(turned, str, "remove the file's orientation tag if the boxes fit the unrotated image")
    if not any(confirmed for _, confirmed in turns):  # a size that fits only once turned shows that the tool turned
        faults.add_each(
            turns,
            lambda turn: f"{image(turn[0])} is turned or mirrored by its EXIF orientation",
            "its boxes are taken to be on the picture as viewers show it, so remove the tag if they are not",
            fatal=False,
        )
    faults.add_each(stacks, str, "the first is read, as annotation tools show it", fatal=False)
    return [path or str(folder / name) for path, name in zip(paths, names, strict=True)], facts


def read_image(path: Path) -> Image:
    """A loose image file, with its size after EXIF rotation."""
    from ciou_plugin.data import pixels  # scoring a results file opens no image, and needs no Pillow

    try:
        with warnings.catch_warnings(), pixels.naming(path), path.open("rb") as file:
            warnings.simplefilter("ignore")  # Pillow's, of large images and of odd metadata
            return with_one_range([Image(path.resolve(), *pixels.measure(file))])[0]
    except OSError as error:
        raise UserError(f"{path} cannot be read as an image ({error.strerror}): name an image file.") from None


def with_one_range(images: Sequence[Image]) -> list[Image]:
    """The same images, of which the deep ones are then read alike."""
    pixel_range = find_range(image.extremes for image in images)
    return [image._replace(pixel_range=pixel_range) for image in images]
