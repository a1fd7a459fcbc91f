"""Large images with known objects: the COCO images, set in grids."""

from __future__ import annotations

import json
from pathlib import Path

from PIL import Image

CELL = 640  # the longest side of a COCO image


def write_mosaics(coco: Path, folder: Path, side: int = 3, count: int | None = None) -> Path:
    """Grids of `side` x `side` images of val2017, at their own size. Returns the annotation file, with boxes only."""
    truth = json.loads((coco / "annotations" / "instances_val2017.json").read_bytes())
    (folder / "images").mkdir(parents=True)
    images, places = [], {}
    for number in range(count or len(truth["images"]) // side**2):
        sheet = Image.new("RGB", (side * CELL,) * 2, "grey")
        for cell, image in enumerate(truth["images"][number * side**2 :][: side**2]):
            left, top = cell % side * CELL, cell // side * CELL
            sheet.paste(Image.open(coco / "val2017" / image["file_name"]), (left, top))
            places[image["id"]] = number, left, top
        sheet.save(folder / "images" / f"{number}.jpg", quality=95)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": sheet.width, "height": sheet.height})
    objects = []
    for each in (each for each in truth["annotations"] if each["image_id"] in places):
        (number, left, top), (x, y, *size) = places[each["image_id"]], each["bbox"]
        kept = {key: each[key] for key in ("id", "category_id", "area", "iscrowd")}
        objects.append({**kept, "image_id": number, "bbox": [x + left, y + top, *size]})
    content = {"images": images, "annotations": objects, "categories": truth["categories"]}
    (folder / "val.json").write_text(json.dumps(content), "utf-8")
    return folder / "val.json"
