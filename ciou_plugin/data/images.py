"""Finding a data set's image files, and checking them against their records."""

from __future__ import annotations

import os
import re
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np

from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats.coco import Id
from ciou_plugin.data.layout import image_folders
from ciou_plugin.data.records import Image, Source
from ciou_plugin.errors import UserError
from ciou_plugin.progress import track

EXIF_ORIENTATION = 0x0112
QUARTER_TURNS = (5, 6, 7, 8)
JPEG_END = b"\xff\xd9"
SAMPLE = 32


def find_files(source: Source, names: Sequence[str]) -> tuple[Path, list[Path | None]]:
    """The folder of the images, and the file that each name stands for."""
    sample = names[:: len(names) // SAMPLE + 1]

    def fit(folder: Path) -> tuple[int, int]:
        """Whether most names are found there, and with how few changes. A missing file does not change the choice."""
        changes = [found[0] for name in sample if (found := _find(folder, name))]
        return min(len(changes), (len(sample) + 1) // 2), -min(changes, default=0)

    folder = (source.images or max(image_folders(source.annotations), key=fit)).resolve()
    return folder, [found[1] if (found := _find(folder, name)) else None for name in names]


def _find(folder: Path, name: str) -> tuple[int, Path] | None:
    """Exporters put their own folders or addresses before a name, so leading parts are dropped until it is found."""
    parts = re.split(r"[\\/]|\?d=", name)
    for start in range(len(parts)):
        rest = "/".join(parts[start:])
        for spelling in (rest, unquote(rest), rest.strip(), normalize("NFC", rest), normalize("NFD", rest)):
            path = folder / spelling
            if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
                return start, path
    return None


def check_files(
    source: Source, ids: Sequence[Id], names: Sequence[str], sizes: np.ndarray, faults: Faults
) -> list[Path]:
    """The path of each image. Sizes of 0, which the annotations left out, are filled in from the files."""
    folder, paths = find_files(source, names)
    missing, damaged, resized, turned, shared = [], [], [], [], []
    first_user: dict[Path, int] = {}
    for row, path in enumerate(track(paths, len(paths), "Checking images")):
        image = f"image {ids[row]!r} ({names[row]!r})"
        if path is None:
            missing.append(f"{image} is not in {folder}" if names[row] else f'image {ids[row]!r} has no "file_name"')
            continue
        if names[other := first_user.setdefault(path, row)] != names[row]:
            shared.append(f"{image} and image {ids[other]!r} ({names[other]!r}) both lead to {path}")
        try:
            stored, upright = _measure(path)
        except Exception as error:  # Pillow's decoders raise many kinds
            damaged.append(f"{image} cannot be read ({error})")
            continue
        stated = tuple(sizes[row].tolist())
        if not stated[0]:
            sizes[row] = upright
        elif stated != upright:
            said = f"{image} is given as {stated[0]} x {stated[1]} but is {upright[0]} x {upright[1]}"
            if stated == stored:
                turned.append(f"{said} after its EXIF rotation")
            else:
                resized.append(said)
    faults.add_each(missing, str, "put it there, or name the folder with --train-images or --val-images")
    faults.add_each(shared, str, "restore the folders that the names refer to")
    faults.add_each(damaged, str, "replace the file, or remove the image and its annotations")
    faults.add_each(resized, str, "use the images that were annotated, or correct the size and the boxes")
    faults.add_each(turned, str, "remove the file's orientation tag if the boxes fit the unrotated image")
    return [path or folder / name for path, name in zip(paths, names, strict=True)]


def read_image(path: Path) -> Image:
    """A loose image file, with its size after EXIF rotation."""
    try:
        return Image(path.resolve(), *_measure(path)[1])
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UserError(f"{path} cannot be read as an image ({error}): name a whole JPEG or PNG file.") from None


def _measure(path: Path) -> tuple[tuple[int, int], tuple[int, int]]:
    """The size as stored, and after EXIF rotation, which both hosts apply. Raises where the file is not whole."""
    import PIL.Image  # scoring a results file opens no image
    import PIL.ImageOps

    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")  # of large images and of odd metadata
        file.seek(max(path.stat().st_size - len(JPEG_END), 0))
        ending = file.read()
        picture = PIL.Image.open(file)
        stored = picture.size
        if picture.format not in ("JPEG", "MPO", "PNG"):
            picture.load()
            return stored, (PIL.ImageOps.exif_transpose(picture) or picture).size
        exif, turned = PIL.Image.Exif(), False
        with suppress(SyntaxError, struct.error):  # both hosts load an image with broken EXIF as it is stored
            exif.load(picture.info.get("exif", b""))
            turned = exif.get(EXIF_ORIENTATION) in QUARTER_TURNS
        if picture.format == "PNG":
            picture.verify()
        elif ending != JPEG_END:  # decoding every image would take minutes on COCO
            picture.load()
        return stored, (stored[::-1] if turned else stored)
