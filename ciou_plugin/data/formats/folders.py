"""What the formats share: reading text, and telling splits and images from the names of files and folders."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ciou_plugin.errors import UserError

Splits = dict[str, list[Path]]  # under "train", "val", "test" or, where names do not tell, "all"

SPLIT_WORDS = dict.fromkeys(["train", "training"], "train")
SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validation", "minival", "eval", "dev"], "val")
SPLIT_WORDS |= dict.fromkeys(["test", "testing"], "test")
HIDDEN = ".", "__"  # how the names of hidden folders start
IMAGE_SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".webp", ".bmp")
IMAGE_SUFFIXES += (".gif", ".avif", ".jp2", ".ppm", ".pgm")
MAX_DEPTH = 3
MAX_FILE_BYTES = 8 * 2**30  # COCO train2017 has 0.44 GiB


def read_bytes(path: Path | str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise UserError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB: divide it into parts.")
            return file.read()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}): check the path.") from None


def read_text(path: Path | str) -> str:
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (see byte {error.start}): save it in UTF-8.") from None


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line for line in map(str.strip, read_text(path).splitlines()) if line]


def beginning(path: Path, length: int = 2**16) -> str:
    """Enough of a file to tell its format. A fault in it is for its reader to report."""
    try:
        with path.open("rb") as file:
            data = file.read(length)
    except OSError:
        return ""
    return data.decode(json.detect_encoding(data), errors="ignore")


def has_text(path: Path) -> bool:
    return bool(beginning(path).strip())


def number(word: str) -> float:
    """NaN for text that is none."""
    try:
        return float(word)
    except ValueError:
        return math.nan


def files_at(folder: Path, depth: int, pattern: str) -> list[Path]:
    """The paths that match `pattern` exactly `depth` folders down, outside hidden folders."""
    paths = sorted(folder.glob("*/" * depth + pattern))
    return [path for path in paths if not any(part.startswith(HIDDEN) for part in path.parts[-1 - depth :])]


def files_below(folder: Path, suffixes: str | tuple[str, ...]) -> Iterator[str]:
    """The relative paths of all such files, in a fixed order. Links are followed, but not in a circle."""

    def walk(prefix: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(here := f"{folder}/{prefix}")
        for entry in () if real in above else sorted(os.scandir(here), key=lambda entry: entry.name):
            if entry.is_dir():
                yield from () if entry.name.startswith(HIDDEN) else walk(f"{prefix}{entry.name}/", above | {real})
            elif entry.name.lower().endswith(suffixes) and entry.name[0] != ".":
                yield prefix + entry.name

    try:
        yield from walk("", frozenset())
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read ({error.strerror}): check the path.") from None


def label_folders(folder: Path, suffix: str, contents: re.Pattern[str]) -> Splits:
    """For each split, the one folder that holds all of its label files, or else each of their folders."""
    places: Splits = {}
    for depth in range(MAX_DEPTH):
        for place in files_at(folder, depth - 1, "*") if depth else [folder]:
            names = os.listdir(place) if place.is_dir() and os.access(place, os.R_OK) else ()
            files = (place / name for name in names if name.lower().endswith(suffix))
            if any(contents.search(beginning(file, 2**10)) for file in islice(files, 100)):
                places.setdefault(split_of(place.relative_to(folder).parts) or "all", []).append(place)
    for split, each in places.items():
        common = Path(os.path.commonpath(each))
        places[split] = [common] if (split_of(common.relative_to(folder).parts) or "all") == split else each
    return places


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] or name


def ids_from_names(names: Sequence[str]) -> list[int | str]:
    """A file's stem, as a number if it is one: so Ultralytics writes results. Files that share one keep their names."""
    stems = (without_suffix(name.rpartition("/")[2]) for name in names)
    ids = [int(stem) if stem.isdecimal() and len(stem) < 19 else stem for stem in stems]
    counts = Counter(ids)
    return [id_ if counts[id_] == 1 else name for id_, name in zip(ids, names, strict=True)]


def split_of(parts: Sequence[str]) -> str | None:
    """The split that the last of these names to mention one stands for."""
    for part in reversed(parts):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", part)
        if splits := {SPLIT_WORDS.get(word.lower()) for word in words} - {None}:
            return splits.pop() if len(splits) == 1 else "all"
    return None
