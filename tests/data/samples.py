"""Small COCO files and folders for the tests, and pycocotools as the reference."""

import contextlib
import copy
import io
import json
import zlib

import pytest
from PIL import Image

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import Source
from ciou_plugin.data.splits import read_splits
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.results import read_results

WIDTH, HEIGHT = 64, 48


def sample(names=("a.jpg", "b.jpg")):
    """Two classes, and one object of each on every image."""
    annotations = [
        {"image_id": image, "category_id": category, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for image in range(1, len(names) + 1)
        for category, box in ((1, [4, 4, 20, 10]), (2, [30, 20, 16, 24]))
    ]
    return {
        "images": [{"id": i, "file_name": name, "width": WIDTH, "height": HEIGHT} for i, name in enumerate(names, 1)],
        "categories": [{"id": 1, "name": "bolt"}, {"id": 2, "name": "écrou"}],
        "annotations": [{"id": i, **annotation} for i, annotation in enumerate(annotations, 1)],
    }


def with_polygons(contents):
    for annotation in contents["annotations"]:
        x, y, w, h = annotation["bbox"]
        annotation["segmentation"] = [[x, y, x + w, y, x + w, y + h, x, y + h]]
    return contents


def save(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(contents))
    return path


def paint(path, size=(WIDTH, HEIGHT), orientation=None):
    """A picture that differs for each path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.new("RGB", size, zlib.crc32(str(path).encode()) & 0xFFFFFF)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    picture.save(path, exif=exif, comment=str(path))
    return path


def export(folder, contents, file="labels.json", images="images"):
    for image in contents["images"]:
        paint(folder / images / image["file_name"])
    return Source(save(folder / file, contents))


def read(folder, contents, **keywords):
    return read_dataset(Source(save(folder / "labels.json", contents)), check_images=False, **keywords)


def evaluate_files(truth, results, iou_type, max_dets=None, **settings):
    dataset = read_dataset(Source(truth, max_dets=max_dets), masks=iou_type == "segm", check_images=False)
    return evaluate(read_results(results, dataset), iou_type, **settings)


def described(dataset):
    """The objects by image position and class name, whatever ids the file uses."""
    o = dataset.objects
    names = [dataset.classes[label] for label in o.labels]
    return sorted(zip(o.image.tolist(), names, o.boxes.tolist(), o.areas.tolist(), o.crowd.tolist(), strict=True))


def pycocotools_scores(truth, results, iou_type):
    """The twelve values, and AP for each category in the order of ids, with None for pycocotools' -1."""
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    with contextlib.redirect_stdout(io.StringIO()):
        reference = coco.COCO()
        reference.dataset = {"info": {}, **copy.deepcopy(truth)}
        reference.createIndex()
        scorer = cocoeval.COCOeval(reference, reference.loadRes(copy.deepcopy(results)), iou_type)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    by_class = scorer.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    return [[None if value < 0 else value for value in values] for values in (scorer.stats, by_class)]


def load(folder, masks=False, **flags):
    spec = DataSpec(folder, **flags)
    return read_splits([find_split(spec, "train")], find_split(spec, "val"), masks=masks)


def ground_truth(dataset):
    """What must not depend on the format: each image's size, and its objects by class name."""
    found = {image.path.name: (image.width, image.height, []) for image in dataset.images}
    for image, *rest in described(dataset):
        found[dataset.images[image].path.name][2].append(rest)
    return found


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
