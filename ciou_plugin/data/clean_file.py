"""The COCO file that a host trains on, whatever format the data came in."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.formats import coco


def write_clean(dataset: Dataset, path: Path) -> None:
    """Write a file in which both hosts' stock loaders see exactly the objects of `dataset`.

    Image paths are absolute. Images, annotations and categories are numbered from 1, in the data set's order.
    """
    objects = dataset.objects
    boxes = objects.boxes.copy()
    growth = np.maximum(1 - boxes[:, 2:], 0)  # MMDetection drops a box with a side under one pixel
    boxes[:, :2] -= growth / 2
    boxes[:, 2:] = np.maximum(boxes[:, 2:], 1)
    columns = [objects.image + 1, objects.labels + 1, boxes, objects.areas, objects.crowd.astype(int)]
    annotations: list[dict[str, Any]] = [
        {"id": number, "image_id": image, "category_id": category, "bbox": box, "area": area, "iscrowd": crowd}
        for number, (image, category, box, area, crowd) in enumerate(
            zip(*(c.tolist() for c in columns), strict=True), 1
        )
    ]
    for annotation, mask in zip(annotations, objects.masks or (), strict=False):
        annotation["segmentation"] = mask
    images = [
        {"id": number, "file_name": str(image.path), "width": image.width, "height": image.height}
        for number, image in enumerate(dataset.images, 1)
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(dataset.classes, 1)]
    coco.write(path, {"info": {}, "images": images, "annotations": annotations, "categories": categories})
