"""Finding a data set's images by their files' names, which some programs write in place of image ids."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.formats.coco import Id, canonical


def _parts(name: object) -> list[str]:
    """The file's name, then its folders from the innermost."""
    return str(name).replace("\\", "/").split("/")[::-1]


def find_by_name(dataset: Dataset, names: Sequence[Id]) -> np.ndarray:
    """The position of the image that each path, name or stem stands for, or -1 where it is none or several."""
    paths = [_parts(file) for file in dataset.names]
    table: dict[Id, list[int]] = defaultdict(list)
    for position, (name, *_) in enumerate(paths):
        for key in {name, canonical(name.rpartition(".")[0] or name)}:
            table[key].append(position)

    def find(name: Id) -> int:
        file, *folders = _parts(name)
        found = table.get(file) or table.get(canonical(file), [])
        if len(found) > 1:  # namesakes in several folders
            shared = [len(commonprefix([folders, paths[position][1:]])) for position in found]
            found = [position for position, depth in zip(found, shared, strict=True) if depth == max(shared)]
        return found[0] if len(found) == 1 else -1

    return np.array([find(name) for name in names], np.int64)
