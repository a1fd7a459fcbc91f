"""Running a detector over a data set, in one process or several, and scoring what it finds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ciou_plugin.data.categories import listed, match_names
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
    positions = match_names(dataset.classes, detector.classes)
    labels = np.full(len(detector.classes), -1)
    for label, position in enumerate(positions):
        if position is not None:
            labels[position] = label
    left_out = [name for name, label in zip(detector.classes, labels, strict=True) if label < 0]
    # With no objects to go by, a class that is spelt otherwise shows as one too many on each side.
    needed = np.unique(dataset.objects.labels) if dataset.labelled or not left_out else range(len(positions))
    if unknown := [dataset.classes[label] for label in needed if positions[label] is None]:
        raise UserError(
            f"The checkpoint was trained on other classes ({listed(left_out or detector.classes)}) than {dataset.path} "
            f"has ({listed(unknown)}): spell the same class alike in both, or train on these classes first."
        )
    if left_out:
        note(f"{dataset.path} lacks the checkpoint's classes {listed(left_out)}, so those detections are left out.")
    return labels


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
