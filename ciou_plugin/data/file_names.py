"""From the names in annotations to image files, through the folders and addresses that exporters put before them."""

# Paths of images stay text: a Path for each of 100,000 files takes a second at every step.
# ruff: noqa: PTH113, PTH118

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from ciou_plugin.data.formats.folders import IMAGE_FOLDERS, SPLIT_WORDS, image_folders
from ciou_plugin.data.records import Source

SAMPLE = 32
SEPARATOR = re.compile(r"[\\/]|\?d=")


class _Found(NamedTuple):
    dropped: tuple[str, ...]  # the leading parts of the name
    path: str


def find_files(source: Source, names: Sequence[str]) -> tuple[Path, list[str | None], list[int]]:
    """The folder of the images, the file that each name stands for, and the positions of those that are in doubt."""
    sample = names[:: len(names) // SAMPLE + 1]

    def fit(folder: Path) -> tuple[int, int]:
        """Whether most names are found there, and with how few changes. A missing file does not change the choice."""
        changes = [len(found.dropped) for name in sample if (found := _find(str(folder), name))]
        return min(len(changes), (len(sample) + 1) // 2), -min(changes, default=0)

    folder = (source.images or max(image_folders(source.annotations), key=fit)).resolve()
    text = str(folder)
    files = [_find(text, name) for name in names]
    prefixes = {found.dropped for found in files if found}
    doubts = {prefix for prefix in prefixes if _in_doubt(prefix, prefixes, folder, named=source.images is not None)}
    doubtful = [row for row, found in enumerate(files) if found and found.dropped in doubts]
    return folder, [found.path if found else None for found in files], doubtful


def _find(folder: str, name: str) -> _Found | None:
    """Leading parts are dropped until the rest is found."""
    if "/" not in name and os.path.isfile(path := os.path.join(folder, name)):
        return _Found((), path)
    parts = [part for part in SEPARATOR.split(name) if part != "."]
    for start in range(len(parts)):
        rest = "/".join(parts[start:])
        for spell in (str, unquote, str.strip, lambda x: normalize("NFC", x), lambda x: normalize("NFD", x)):
            if os.path.isfile(path := os.path.join(folder, spell(rest))):
                return _Found(tuple(parts[:start]), path)
    return None


def _in_doubt(prefix: tuple[str, ...], prefixes: set[tuple[str, ...]], folder: Path, named: bool) -> bool:
    """Whether a dropped folder may be a part of the data that is missing, and not the exporter's own."""
    if not prefix or prefix[-1] == folder.name or prefix[-1].lower() in ("..", *map(str.lower, IMAGE_FOLDERS)):
        return False
    if any(prefix[:length] in prefixes for length in range(len(prefix))):
        return True  # other names keep a folder at this depth, or have none
    elsewhere = prefix[0] in ("", "..", "~") or prefix[0].endswith(":")  # another disk or a server
    return not (elsewhere or named or prefix[-1].lower().rstrip("0123456789") in SPLIT_WORDS)
