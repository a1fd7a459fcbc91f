"""The COCO file that a host trains on, whatever format the data came in."""

import hashlib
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
    objects = dataset.objects
    boxes = objects.boxes.copy()
    growth = np.maximum(1 - boxes[:, 2:], 0)  # MMDetection drops a box with a side under one pixel
    boxes[:, :2] -= growth / 2
    boxes[:, 2:] = np.maximum(boxes[:, 2:], 1)
    columns = [objects.image + 1, objects.labels + 1, boxes, objects.areas, objects.crowd.astype(int)]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    annotations = [
        {"id": number, "image_id": image, "category_id": category, "bbox": box, "area": area, "iscrowd": crowd}
        for number, (image, category, box, area, crowd) in enumerate(rows, 1)
    ]
    for annotation, mask in zip(annotations, objects.masks or (), strict=False):
        annotation["segmentation"] = mask
    files = _converted(dataset, copies) if copies else dataset.files
    images = [
        {"id": number, "file_name": file, "width": width, "height": height}
        for number, (file, (width, height)) in enumerate(zip(files, dataset.sizes.tolist(), strict=True), 1)
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(dataset.classes, 1)]
    coco.write(path, {"info": {}, "images": images, "annotations": annotations, "categories": categories})


def _converted(dataset: Dataset, copies: Path) -> list[str]:
    """Each image's own file, or its copy. The runs of a comparison share the folder."""
    files, digests = list(dataset.files), dataset.digests
    rows = [row for row, image in enumerate(dataset.images) if not image.storage.plain]
    for row in track(rows, "Converting images"):
        key = hashlib.sha256(digests[row] + str(dataset.pixel_range).encode()).hexdigest()[:16]
        copy = copies.absolute() / f"{Path(files[row]).stem[:60]}.{key}.png"
        copies.mkdir(parents=True, exist_ok=True)
        with FileLock(copies / ".lock"):
            if not copy.exists():
                with replacing(copy) as draft:
                    draft.write_bytes(plain_bytes(files[row], dataset.pixel_range, compression=1))
        files[row] = str(copy)
    return files
