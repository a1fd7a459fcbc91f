"""Saving a folder of COCO files (train.json, val.json and images/) in the other formats, for any test to use."""

import json
import shutil
from xml.sax.saxutils import escape

SPLITS = ("train", "val")


def _images(folder, split):
    """The class names, and each image's record with its annotations. Those get a `label` that counts from 0."""
    contents = json.loads((folder / f"{split}.json").read_text())
    labels = {category["id"]: label for label, category in enumerate(contents["categories"])}
    images = {image["id"]: (image, []) for image in contents["images"]}
    for annotation in contents["annotations"]:
        images[annotation["image_id"]][1].append(annotation | {"label": labels[annotation["category_id"]]})
    return [category["name"] for category in contents["categories"]], images.values()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def _copy(file, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, folder / file.name)


def yolo_line(annotation, width, height, polygons=False):
    x, y, w, h = annotation["bbox"]
    pixels = annotation["segmentation"][0] if polygons else [x + w / 2, y + h / 2, w, h]
    fractions = (f"{value / (height if at % 2 else width):.6f}" for at, value in enumerate(pixels))
    return f"{annotation['label']} {' '.join(fractions)}\n"


def write_yolo(coco, folder, *, images="images/{split}", labels="labels/{split}", polygons=False):
    """In Ultralytics' layout, unless the two patterns give another. Returns the data.yaml."""
    for split in SPLITS:
        names, records = _images(coco, split)
        for image, annotations in records:
            file = coco / "images" / image["file_name"]
            _copy(file, folder / images.format(split=split))
            lines = (yolo_line(each, image["width"], image["height"], polygons) for each in annotations)
            write(folder / labels.format(split=split) / f"{file.stem}.txt", "".join(lines))
    lines = [f"{split}: {images.format(split=split)}" for split in SPLITS]
    lines += ["names:", *(f"  {label}: {name}" for label, name in enumerate(names))]
    return write(folder / "data.yaml", "\n".join(lines) + "\n")


def voc_text(image, annotations, names):
    lines = ["<annotation>", f"  <filename>{escape(image['file_name'])}</filename>"]
    lines += [f"  <size><width>{image['width']}</width><height>{image['height']}</height><depth>3</depth></size>"]
    for each in annotations:
        x, y, w, h = each["bbox"]
        lines += ["  <object>", f"    <name>{escape(names[each['label']])}</name>"]
        lines += [f"    <difficult>{each.get('iscrowd', 0)}</difficult>"]
        lines += [f"    <bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox>"]
        lines += ["  </object>"]
    return "\n".join([*lines, "</annotation>\n"])


def write_voc(coco, folder, *, images="JPEGImages", annotations="Annotations"):
    """In the devkit's layout, or without its lists where the two patterns hold {split}. Returns the folder."""
    for split in SPLITS:
        names, records = _images(coco, split)
        stems = []
        for image, objects in records:
            file = coco / "images" / image["file_name"]
            _copy(file, folder / images.format(split=split))
            write(folder / annotations.format(split=split) / f"{file.stem}.xml", voc_text(image, objects, names))
            stems.append(file.stem + "\n")
        if annotations == "Annotations":
            write(folder / "ImageSets/Main" / f"{split}.txt", "".join(stems))
    return folder
