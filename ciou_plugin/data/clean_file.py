"""The COCO file that a host trains on, whatever format the data came in."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.formats import coco
from ciou_plugin.data.pixels import plain_bytes
from ciou_plugin.files import replacing
from ciou_plugin.progress import track


def write_clean(dataset: Dataset, path: Path, copies: Path | None = None) -> None:
    """Write a file in which both hosts' stock loaders see exactly the objects of `dataset`.

    Image paths are absolute. Images, annotations and categories are numbered from 1, in the data set's order.
    Image files that a loader might misread are converted once, into the folder `copies` if there is one.
    """
    boxes = dataset.objects.boxes.copy()
    boxes[:, :2] -= np.maximum(1 - boxes[:, 2:], 0) / 2  # MMDetection drops a box with a side under one pixel
    boxes[:, 2:] = np.maximum(boxes[:, 2:], 1)
    files = _converted(dataset, copies) if copies else dataset.files
    clean = replace(dataset, files=files, objects=replace(dataset.objects, boxes=boxes))
    coco.write(path, clean.as_coco(range(1, len(files) + 1), range(1, len(dataset.classes) + 1)))


def _converted(dataset: Dataset, copies: Path) -> list[str]:
    """Each image's own file, or its copy. The runs of a comparison share the folder."""
    files = list(dataset.files)
    rows = [row for row, facts in enumerate(dataset.facts) if not facts.storage.plain]
    for row in track(rows, "Converting images"):
        key = hashlib.sha256(dataset.facts[row].digest + str(dataset.pixel_range).encode()).hexdigest()[:16]
        copy = copies.absolute() / f"{Path(files[row]).stem[:60]}.{key}.png"
        copies.mkdir(parents=True, exist_ok=True)
        with FileLock(copies / ".lock"):
            if not copy.exists():
                with replacing(copy) as draft:
                    draft.write_bytes(plain_bytes(files[row], dataset.pixel_range, compression=1))
        files[row] = str(copy)
    return files
