"""The outputs that a test or a detection may be asked for: files of predictions, and pictures."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.formats import coco
from ciou_plugin.data.records import Detections
from ciou_plugin.errors import UserError
from ciou_plugin.files import check_writable, replacing
from ciou_plugin.progress import track

SHOWN_FROM_SCORE = 0.3
COCO_IDS = tuple(id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))


def check_destinations(predictions: Path | None, pictures: Path | None) -> None:
    """Call this before the test, so that a refusal costs nothing."""
    if predictions is not None and predictions.suffix not in (".json", ".pkl", ".pickle"):
        raise UserError(f"`out` is {predictions}: end it with .json for COCO results, or .pkl for MMDetection's tools.")
    if predictions is not None and predictions.exists():
        raise UserError(f"{predictions} exists: give `out` another name, or remove that file.")
    if pictures is not None and pictures.exists() and (not pictures.is_dir() or any(pictures.iterdir())):
        raise UserError(f"{pictures} is not empty: give `show_dir` a new folder.")
    if predictions is not None and predictions.suffix != ".json" and not find_spec("torch"):
        raise UserError(f"{predictions} would hold tensors, and torch is not installed: end its name with .json.")
    check_writable(predictions, pictures)


def category_ids(classes: Sequence[str]) -> tuple[int, ...]:
    """Where no annotation file gives them: COCO's own for its 80 classes, and otherwise from 1."""
    is_coco = len(classes) == len(COCO_IDS) and (classes[0], classes[-1]) == ("person", "toothbrush")
    return COCO_IDS if is_coco else tuple(range(1, len(classes) + 1))


def write_loose_results(detections: Mapping[Path, Detections], classes: Sequence[str], path: Path) -> None:
    """COCO results for images that have no ids. As in COCO and Ultralytics, a file's stem stands for its id."""
    stems = [coco.canonical(file.stem) for file in detections]
    image_ids = stems if len(set(stems)) == len(stems) else [str(file) for file in detections]
    ids, rows = category_ids(classes), list[dict[str, Any]]()
    for image_id, (file, found) in zip(image_ids, detections.items(), strict=True):
        boxes = found.boxes.astype(float)
        boxes[:, 2:] -= boxes[:, :2]
        for at, (label, box, score) in enumerate(
            zip(found.labels.tolist(), boxes.tolist(), found.scores.tolist(), strict=True)
        ):
            mask = {} if found.rles is None else {"segmentation": found.rles[at]}
            about = {"image_id": image_id, "file_name": str(file), "category_id": ids[label], "class": classes[label]}
            rows.append({**about, "bbox": box, "score": score, **mask})
    coco.write(path, rows)


def write_pickle(detections: Sequence[Detections], dataset: Dataset, path: Path) -> None:
    """In the form that MMDetection's analysis tools read."""
    import torch

    samples = []
    for image_id, image, found in zip(dataset.image_ids, dataset.images, detections, strict=True):
        instances = dict(zip(("bboxes", "scores", "labels"), map(torch.from_numpy, found[:3]), strict=True))
        masks = {} if found.rles is None else {"masks": found.rles}
        about = {"img_id": image_id, "img_path": str(image.path), "ori_shape": (image.height, image.width)}
        samples.append({**about, "pred_instances": {**instances, **masks}})
    with replacing(path) as draft:
        draft.write_bytes(pickle.dumps(samples))


def write_pictures(detections: Sequence[Detections], dataset: Dataset, folder: Path) -> None:
    """One picture an image, numbered, since images in different folders may share a name."""
    from ciou_plugin.reporting.drawing import draw

    folder.mkdir(parents=True, exist_ok=True)
    pairs = track(zip(dataset.images, detections, strict=True), len(dataset.images), "Drawing")
    for number, (image, found) in enumerate(pairs, start=1):
        draw(image, found.select(found.scores >= SHOWN_FROM_SCORE), dataset.classes).save(
            folder / f"{number}_{image.path.stem}.jpg"
        )
