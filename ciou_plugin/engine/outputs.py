"""The optional outputs of a test: a file of predictions, and pictures."""

from __future__ import annotations

import pickle
from pathlib import Path

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.engine.jobs import Outcome
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.results import write_results
from ciou_plugin.files import replacing
from ciou_plugin.progress import track

SHOWN_FROM_SCORE = 0.3


def check_destinations(predictions: Path | None, pictures: Path | None) -> None:
    """Call this before the test, so that a refusal costs nothing."""
    if predictions is not None and predictions.suffix not in (".json", ".pkl", ".pickle"):
        raise UserError(f"--out is {predictions}: end it with .json for COCO results, or .pkl for MMDetection's tools.")
    if predictions is not None and predictions.exists():
        raise UserError(f"{predictions} exists: give --out another name, or remove that file.")
    if pictures is not None and pictures.exists() and any(pictures.iterdir()):
        raise UserError(f"{pictures} is not empty: give --show-dir a new folder.")


def write_predictions(outcome: Outcome, dataset: Dataset, path: Path) -> None:
    """COCO results as .json. A pickle has the form that MMDetection's analysis tools read."""
    if path.suffix == ".json":
        write_results(outcome.results, path)
        return
    import torch

    samples = []
    for image_id, image, found in zip(dataset.image_ids, dataset.images, outcome.detections, strict=True):
        instances = dict(zip(("bboxes", "scores", "labels"), map(torch.from_numpy, found[:3]), strict=True))
        masks = {} if found.masks is None else {"masks": found.masks}
        about = {"img_id": image_id, "img_path": str(image.path), "ori_shape": (image.height, image.width)}
        samples.append({**about, "pred_instances": {**instances, **masks}})
    with replacing(path) as draft:
        draft.write_bytes(pickle.dumps(samples))


def write_pictures(outcome: Outcome, dataset: Dataset, folder: Path) -> None:
    """One picture an image, numbered, since images in different folders may share a name."""
    from ciou_plugin.reporting.drawing import draw

    folder.mkdir(parents=True, exist_ok=True)
    pairs = track(zip(dataset.images, outcome.detections, strict=True), len(dataset.images), "Drawing")
    for number, (image, found) in enumerate(pairs, start=1):
        draw(image, found.select(found.scores >= SHOWN_FROM_SCORE), dataset.classes).save(
            folder / f"{number}_{image.path.stem}.jpg"
        )
