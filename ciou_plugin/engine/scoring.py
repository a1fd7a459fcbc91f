"""Running a detector over a data set, in one process or several, and scoring what it finds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.metrics import Scores, evaluate
from ciou_plugin.evaluation.results import Results
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.protocol import Detector
from ciou_plugin.progress import note, track


def label_map(detector: Detector, dataset: Dataset) -> np.ndarray:
    """For each of the detector's labels, the data set's label of that name, or -1 where it has no such class."""
    present = [dataset.classes[label] for label in np.unique(dataset.objects.labels)]
    if unknown := [name for name in present if name not in detector.classes]:
        raise UserError(
            f"The checkpoint was trained on other classes ({_some(detector.classes)}) than {dataset.path} has "
            f"({_some(unknown)}): give the data that it was trained for, or train on these classes first."
        )
    if left_out := [name for name in detector.classes if name not in dataset.classes]:
        note(f"{dataset.path} lacks the checkpoint's classes {_some(left_out)}, so those detections are left out.")
    labels = {name: label for label, name in enumerate(dataset.classes)}
    return np.array([labels.get(name, -1) for name in detector.classes])


def _some(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _relabel(found: Detections, labels: np.ndarray) -> Detections:
    labels = labels[found.labels]
    return found._replace(labels=labels).select(labels >= 0)


def detect_all(detector: Detector, dataset: Dataset) -> list[Detections]:
    """Detections for each image, with the data set's labels. Processes share the images, and none is seen twice."""
    labels, count = label_map(detector, dataset), distributed.count()
    mine = dataset.images[distributed.rank() :: count]
    shares = distributed.gather(
        [_relabel(found, labels) for found in track(detector.predict(mine), len(mine), "Testing")]
    )
    return [shares[index % count][index // count] for index in range(len(dataset.images))]


def score(
    dataset: Dataset,
    results: Results,
    iou_types: Sequence[IouType],
    max_dets: int | None = None,
    score_threshold: float | None = None,
) -> dict[IouType, Scores]:
    return {
        iou_type: evaluate(dataset, results, iou_type, max_dets=max_dets, score_threshold=score_threshold)
        for iou_type in iou_types
    }


def summaries(scores: Mapping[IouType, Scores]) -> dict[str, Any]:
    return {iou_type: dict(each.summary) for iou_type, each in scores.items()}
