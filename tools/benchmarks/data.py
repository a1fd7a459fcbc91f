"""Scoring results and reading annotations, on generated files of COCO's size."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import hotcoco
import msgspec
import numpy as np
from PIL import Image

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.formats import coco
from ciou_plugin.data.records import Source

from .harness import Case, Command, Context

VAL_IMAGES, TRAIN_IMAGES, CLASSES = 5_000, 118_000, 80
OBJECTS_IN_AN_IMAGE, DETECTIONS_IN_AN_IMAGE = 7.29, 100
SIZE = (640, 480)

PEER_LOAD = "import sys; from pycocotools.coco import COCO; truth = COCO(sys.argv[1])"
PEER_EVAL = f"""{PEER_LOAD}
from pycocotools.cocoeval import COCOeval
scorer = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
scorer.evaluate(); scorer.accumulate(); scorer.summarize(); print(scorer.stats.tolist())"""
OUR_LOAD = """import sys, pathlib
from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Source
read_dataset(Source(pathlib.Path(sys.argv[1])), masks=sys.argv[2] == "masks", check_images=False)"""

Columns = tuple[np.ndarray, np.ndarray, np.ndarray]  # each object's image, class and box


def _rows(columns: Columns) -> Iterator[dict]:
    for image, label, box in zip(*(column.tolist() for column in columns), strict=True):
        yield {"image_id": image, "category_id": label, "bbox": box}


def _write_annotations(path: Path, images: int) -> Columns:
    """An image has a few classes, and every object a polygon of 28 points, so that the file is as large as COCO's."""
    random, count = np.random.default_rng(0), round(images * OBJECTS_IN_AN_IMAGE)
    sides = np.exp(random.uniform(np.log(8), np.log(300), (count, 2)))
    image = random.integers(images, size=count)
    boxes = np.hstack([random.random((count, 2)) * (SIZE - sides), sides]).round(2)
    columns = image, (image + random.geometric(0.4, count)) % CLASSES, boxes
    polygon = msgspec.Raw(msgspec.json.encode([random.uniform(0, min(SIZE), 56).round(2).tolist()]))
    annotations = [
        {"id": id_, **row, "area": round(row["bbox"][2] * row["bbox"][3] / 2, 4), "iscrowd": 0, "segmentation": polygon}
        for id_, row in enumerate(_rows(columns), 1)
    ]
    records = [{"id": id_, "file_name": f"{id_:012}.jpg", "width": SIZE[0], "height": SIZE[1]} for id_ in range(images)]
    categories = [{"id": id_, "name": f"class {id_}"} for id_ in range(CLASSES)]
    coco.write(path, {"info": {}, "images": records, "annotations": annotations, "categories": categories})
    return columns


def _write_results(path: Path, objects: Columns, count: int) -> None:
    """Detections scattered around the objects, three in ten of them with a random class."""
    random = np.random.default_rng(1)
    rows = random.integers(len(objects[0]), size=count)
    image, labels, boxes = (column[rows[np.argsort(objects[0][rows])]] for column in objects)
    boxes = (boxes + random.normal(0, 0.15, (count, 4)) * np.tile(boxes[:, 2:], 2)).astype(np.float32)
    labels = np.where(random.random(count) < 0.7, labels, random.integers(CLASSES, size=count))
    scored = zip(_rows((image, labels, boxes)), random.random(count).tolist(), strict=True)
    coco.write(path, [{**row, "score": score} for row, score in scored])


def _evaluation(folder: Path, images: int) -> tuple[Command, Command]:
    truth, results = folder / "truth.json", folder / "results.json"
    _write_results(results, _write_annotations(truth, images), images * DETECTIONS_IN_AN_IMAGE)
    ours = Command(sys.executable, "-m", "ciou_plugin", "eval", truth, results, "--json")
    return ours, Command(sys.executable, "-c", PEER_EVAL, truth, results)


def _write_yolo_and_voc(folder: Path, images: int) -> None:
    """The same objects as YOLO labels and as VOC files. Every image is a link to one JPEG."""
    image, labels, boxes = _write_annotations(folder / "truth.json", images)
    Image.linear_gradient("L").resize(SIZE).convert("RGB").save(folder / "picture.jpg")
    lines, objects = [""] * images, [""] * images
    for row, label, (x, y, w, h) in zip(image.tolist(), labels.tolist(), boxes.tolist(), strict=True):
        fractions = np.divide([x + w / 2, y + h / 2, w, h], SIZE * 2)
        lines[row] += f"{label} {' '.join(f'{value:.6f}' for value in fractions)}\n"
        corners = f"<xmin>{x:.0f}</xmin><ymin>{y:.0f}</ymin><xmax>{x + w:.0f}</xmax><ymax>{y + h:.0f}</ymax>"
        objects[row] += f"<object><name>class {label}</name><difficult>0</difficult><bndbox>{corners}</bndbox></object>"
    for name in ("images", "labels", "Annotations"):
        (folder / name).mkdir()
    for row in range(images):
        head = f"<filename>{row}.jpg</filename><size><width>{SIZE[0]}</width><height>{SIZE[1]}</height></size>"
        (folder / "Annotations" / f"{row}.xml").write_text(f"<annotation>{head}{objects[row]}</annotation>")
        (folder / "labels" / f"{row}.txt").write_text(lines[row])
        os.link(folder / "picture.jpg", folder / "images" / f"{row}.jpg")
    names = f"names: [{', '.join(f'class {label}' for label in range(CLASSES))}]\n"
    (folder / "data.yaml").write_text(f"val: images\n{names}")
    (folder / "labels" / "data.yaml").write_text(names)  # where hotcoco looks


def _other_formats(folder: Path) -> Iterator[Case]:
    """hotcoco's are the fastest readers that we know of. They check nothing, and its VOC reader opens no image."""
    _write_yolo_and_voc(folder, VAL_IMAGES)

    def ours(annotations: str, cached: bool) -> None:
        """As `ciou eval` reads them: YOLO's images are opened for their sizes and checked to be whole."""
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder) if cached else tempfile.mkdtemp(dir=folder)):
            read_dataset(Source(folder / annotations), check_images=False)

    ours("data.yaml", cached=True)
    yolo = {"hotcoco": lambda: hotcoco.COCO.from_yolo(str(folder / "labels"), str(folder / "images"))}
    yield Case("Read and check 5,000 generated images with YOLO labels", lambda: ours("data.yaml", False), yolo)
    yield Case("The same YOLO folder again, with its images unchanged", lambda: ours("data.yaml", True), yolo)
    voc = {"hotcoco": lambda: hotcoco.COCO.from_voc(str(folder))}
    yield Case("Read and check 5,000 generated VOC files", lambda: ours("Annotations", True), voc)


def cases(context: Context) -> Iterator[Case]:
    ours, peer = _evaluation(context.scratch, VAL_IMAGES)
    yield Case("`ciou eval`, 500,000 generated detections", ours, {"pycocotools": peer}, {"pycocotools": 15})
    if peer.output:  # the case was chosen, and has run
        expected = json.loads(peer.output.splitlines()[-1])
        np.testing.assert_allclose(list(json.loads(ours.output)["bbox"].values()), expected, rtol=0, atol=1e-9)
    yield Case("`ciou eval`, ten times those images and detections", _evaluation(context.scratch, 10 * VAL_IMAGES)[0])

    train = context.scratch / "truth.json"
    _write_annotations(train, TRAIN_IMAGES)
    for task in ("boxes", "masks"):
        ours, peer = (
            Command(sys.executable, "-c", OUR_LOAD, train, task),
            Command(sys.executable, "-c", PEER_LOAD, train),
        )
        name = f"Read and check 860,000 generated {task} on 118,000 images"
        yield Case(name, ours, {"pycocotools": peer}, {"pycocotools": 1})
    yield from _other_formats(context.scratch / "formats")
