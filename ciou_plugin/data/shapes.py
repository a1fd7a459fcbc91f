"""A generated data set of crowded, overlapping shapes, with masks, that a small detector learns in under a minute."""

import colorsys
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as rle
from PIL import Image, ImageDraw

from ciou_plugin.data.formats import coco
from ciou_plugin.data.masks import as_text
from ciou_plugin.files import replacing

_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
# Each class's outline within the unit square, and the hue around which its colours lie.
CLASSES = {
    "ellipse": (np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) / 2 + 0.5, 0.02),
    "rectangle": (np.array([[0, 0], [1, 0], [1, 1], [0, 1]]), 0.35),
    "triangle": (np.array([[0.5, 0], [1, 1], [0, 1]]), 0.62),
}
MIN_VISIBLE = 0.6  # of each shape's area, after those in front of it are drawn


def generate(folder: Path, *, train: int = 512, val: int = 128, size: int = 128, seed: int = 0) -> None:
    """Write train.json, val.json and images/ into `folder`. The same arguments give the same files."""
    for stream, (split, count) in enumerate({"train": train, "val": val}.items()):
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            picture, owner, labels = draw_scene(np.random.default_rng([seed, stream, number]), size)
            name = f"{split}_{number:05}.png"
            with replacing(folder / "images" / name) as draft:
                picture.save(draft, "PNG", compress_level=1)
            images.append({"id": number, "file_name": name, "width": size, "height": size})
            for shape, label in enumerate(labels, 1):  # as in COCO, a box and a mask cover what can be seen
                mask = as_text(rle.encode(np.asfortranarray(owner == shape)))
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1}
                box, area = rle.to_bbox(mask).tolist(), int(rle.area(mask))
                annotations.append({**ids, "bbox": box, "area": area, "iscrowd": 0, "segmentation": mask})
        categories = [{"id": id_, "name": name} for id_, name in enumerate(CLASSES, 1)]
        contents = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        coco.write(folder / f"{split}.json", contents)


def draw_scene(random: np.random.Generator, size: int) -> tuple[Image.Image, np.ndarray, list[int]]:
    """Shapes drawn back to front. Also the number of the shape that each pixel shows, or 0, and their labels."""
    picture = Image.new("RGB", (size, size), tuple(random.integers(25, 70, 3).tolist()))
    owner = np.zeros((size, size), np.uint8)
    labels: list[int] = []
    areas: list[int] = []
    centres: list[np.ndarray] = []
    wanted = random.integers(5, 10)
    for _ in range(5 * wanted):
        extent = size * random.uniform(0.16, 0.32) * np.exp(random.uniform(-0.35, 0.35) * np.array([1, -1]))
        label, centre = int(random.integers(len(CLASSES))), random.uniform(0, size, 2)
        if centres and random.random() < 0.6:  # crowd an earlier shape, often of the same class: NMS's hard case
            neighbour = random.integers(len(centres))
            centre = centres[neighbour] + random.uniform(-0.8, 0.8, 2) * extent
            label = labels[neighbour] if random.random() < 0.5 else label
        centre = np.clip(centre, extent / 2, size - 1 - extent / 2)
        outline, hue = list(CLASSES.values())[label]
        points = (centre + (outline - 0.5) * extent).round().ravel().tolist()
        stencil = Image.new("L", (size, size))
        ImageDraw.Draw(stencil).polygon(points, fill=1, outline=2)
        covered = np.asarray(stencil) > 0
        visible = np.bincount(owner[~covered], minlength=len(labels) + 1)[1:]
        if (visible < MIN_VISIBLE * np.array(areas)).any():
            continue
        colour = colorsys.hsv_to_rgb((hue + random.uniform(-0.09, 0.09)) % 1, *random.uniform(0.55, 1, 2))
        ImageDraw.Draw(picture).polygon(points, fill=tuple(int(255 * part) for part in colour), outline="white")
        labels.append(label)
        areas.append(int(covered.sum()))
        centres.append(centre)
        owner[covered] = len(labels)
        if len(labels) == wanted:
            break
    return picture, owner, labels
