"""Finding a data set's image files, and checking them against their records."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np

from ciou_plugin.data.cache import UNKNOWN, Facts, ImageCache
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats.coco import Id
from ciou_plugin.data.formats.folders import SPLIT_WORDS, split_of

IMAGE_FOLDERS = ("images", "data", "JPEGImages", "imgs", "img")
SAMPLE = 32  # of the names, by which their folder is chosen
SEPARATOR = re.compile(r"[\\/]|\?d=")
PUT_IT_THERE = "put it there, or name the folder with `train_images` or `val_images`"


def check_files(
    given: Path | None, ids: Sequence[Id], names: Sequence[str], sizes: np.ndarray, cache: ImageCache, faults: Faults
) -> tuple[list[str], list[Facts]]:
    """The path of each image, and its facts. Sizes that the annotations leave at 0 are filled in.

    `given` is the images' folder. If it is None, the folder is looked for near the annotations.
    """

    def image(row: int) -> str:
        return f"image {ids[row]!r} ({names[row]!r})"

    folder = str((given or _likeliest_folder(faults.file, names)).resolve())
    found = [_find(folder, name) for name in names]
    files = [path or os.path.join(folder, name) for (_, path), name in zip(found, names, strict=True)]
    prefixes = {prefix for prefix, path in found if path}
    doubts = {prefix for prefix in prefixes if _in_doubt(prefix, prefixes, Path(folder), bool(given))}
    examined = cache.examine([path for _, path in found if path])
    first_user: dict[str, int] = {}
    for row, ((prefix, path), stated) in enumerate(zip(found, sizes.tolist(), strict=True)):
        if path is None:
            absent = f"{image(row)} is not in {folder}" if names[row] else f'image {ids[row]!r} has no "file_name"'
            faults.add(absent, PUT_IT_THERE)
            continue
        if names[other := first_user.setdefault(path, row)] != names[row]:
            shared = f"{image(row)} and {image(other)} both lead to {path}"
            faults.add(shared, "restore the folders that the names refer to")
        if prefix in doubts:
            doubt = f"{image(row)} is not in {folder}, and {path} may be another picture"
            faults.add(doubt, "restore the folder that the name refers to, or correct the name")
        facts = examined[path]
        if facts.error:
            faults.add(f"{image(row)} {facts.error.cause}", facts.error.remedy)
            continue
        size = [facts.width, facts.height]
        if facts.storage.stack:
            faults.add(f"{image(row)} has several pages", "the first is read, as in annotation tools", fatal=False)
        if not stated[0]:
            sizes[row] = size
        elif stated != size:
            said = f"{image(row)} is given as {stated[0]} x {stated[1]} but is {size[0]} x {size[1]}"
            if facts.storage.orientation > 4 and stated == size[::-1]:
                remedy = "remove the file's orientation tag if the boxes fit the unrotated image"
                faults.add(f"{said} after its EXIF rotation", remedy)
            else:
                faults.add(said, "use the images that were annotated, or correct the size and the boxes")
        elif facts.storage.orientation > 1:
            remedy = "its boxes are taken to be on the picture as viewers show it, so remove the tag if they are not"
            faults.add(f"{image(row)} is turned or mirrored by its EXIF orientation", remedy, fatal=False)
    return files, [examined.get(file, UNKNOWN) for file in files]


def _likeliest_folder(annotations: Path, names: Sequence[str]) -> Path:
    """Of the folders in which exporters put a file's images, the first that holds most of them."""
    sample = names[:: len(names) // SAMPLE + 1]

    def fit(folder: Path) -> tuple[int, int]:
        """Half of the names suffice, so that a missing file does not change the choice. Then whole names win."""
        found = (_find(str(folder), name) for name in sample)
        dropped = [len(prefix) for prefix, path in found if path]
        return min(len(dropped), (len(sample) + 1) // 2), -min(dropped, default=0)

    here = annotations.absolute().parent
    subset = re.sub(r"^(instances?|annotations?)_|[_.](annotations?|coco)$", "", annotations.stem)
    split, folders = split_of([annotations.stem]), []
    for base in (here, here.parent):
        folders += [base / subset, base / subset / "images", base / "images" / subset, base / "images" / here.name]
        folders += [base / name for name in (*IMAGE_FOLDERS, "")]
        alike = [path for path in base.glob("*/") if split and split_of([path.name]) == split and path.is_dir()]
        folders += alike if len(alike) == 1 else []
    return max(filter(Path.is_dir, folders), key=fit)


def _find(folder: str, name: str) -> tuple[tuple[str, ...], str | None]:
    """Leading parts of the name are dropped until the rest is found. Returns those parts and the file."""
    if "/" not in name and os.path.isfile(path := os.path.join(folder, name)):
        return (), path
    parts = [part for part in SEPARATOR.split(name) if part != "."]
    for start in range(len(parts)):
        rest = "/".join(parts[start:])
        for spell in (str, unquote, str.strip, lambda x: normalize("NFC", x), lambda x: normalize("NFD", x)):
            if os.path.isfile(path := os.path.join(folder, spell(rest))):
                return tuple(parts[:start]), path
    return (), None


def _in_doubt(prefix: tuple[str, ...], prefixes: set[tuple[str, ...]], folder: Path, named: bool) -> bool:
    """Whether a dropped folder may be a part of the data that is missing, and not the exporter's own."""
    if not prefix or prefix[-1] == folder.name or prefix[-1].lower() in ("..", *map(str.lower, IMAGE_FOLDERS)):
        return False
    if any(prefix[:length] in prefixes for length in range(len(prefix))):
        return True  # other names keep a folder at this depth, or have none
    elsewhere = prefix[0] in ("", "..", "~") or prefix[0].endswith(":")  # another disk or a server
    return not (elsewhere or named or prefix[-1].lower().rstrip("0123456789") in SPLIT_WORDS)
