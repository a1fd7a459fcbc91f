"""Running a detector over a data set, in one process or several, and scoring what it finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ciou_plugin.data.categories import listed, match_names
from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.depth import note_range
from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.engine.tiles import note_if_shrunk, predict_in_tiles
from ciou_plugin.engine.workdir import METRICS, RESULTS
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.conventions import COCO_IDS
from ciou_plugin.evaluation.metrics import Scores, evaluate, scores_as_json
from ciou_plugin.evaluation.operating_point import Cut
from ciou_plugin.evaluation.results import Results, collect, write_results
from ciou_plugin.files import write_stored
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.predictor import Predictor
from ciou_plugin.progress import note, track

if TYPE_CHECKING:
    from ciou_plugin.engine.detector import Detector

SHOWN_FROM_SCORE = 0.3  # where a detector has no cuts of its own


@dataclass(frozen=True, repr=False)
class Run:
    """A checkpoint with its scores, as `train` returns it."""

    checkpoint: Path
    dataset: Dataset
    detections: Sequence[Detections]  # for each of its images
    results: Results
    scores: dict[IouType, Scores]  # empty for a split with no labels
    work_dir: Path | None = None
    best: Run | None = None  # where training has kept its best checkpoint beside the last

    @property
    def metrics(self) -> dict[str, Any]:
        """What `evaluate` returns."""
        about: dict[str, Any] = {"checkpoint": str(self.checkpoint)}
        about |= {"work_dir": str(self.work_dir)} if self.work_dir else {}
        if self.scores:
            return scores_as_json(self.scores) | about | ({"best": self.best.metrics} if self.best else {})
        about |= {"scored": False, "images": len(self.detections), "detections": len(self.results)}
        return about | ({"results": str(self.work_dir / RESULTS)} if self.work_dir else {})

    def saved(self, folder: Path) -> Run:
        def write() -> None:
            write_results(self.results, folder / RESULTS)
            if self.scores:
                paths = {"checkpoint": str(self.checkpoint.resolve()), "annotations": str(self.dataset.path.resolve())}
                write_stored(folder / METRICS, self.metrics | paths)

        distributed.on_first(write)
        return replace(self, work_dir=folder)


def score_detector(
    detector: Detector,
    val: Dataset,
    score_thr: float | None = None,
    detections: Sequence[Detections] | None = None,
    tile: int | None = None,
) -> Run:
    """Give `detections` where the detector has already made them."""
    detector = detector.for_data(val)
    if not val.classes:
        ids = category_ids(detector.classes)
        span = f"from {ids[0]} to {ids[-1]}"
        note(f"{val.path} lists no categories, so the model's classes get the ids {span}, in order.")
        val = replace(val, classes=detector.classes, category_ids=ids)
    cut: Cut | None = score_thr
    if score_thr is None and (cuts := detector.cuts):  # it has applied them, so a name that differs does no harm
        cut = np.array([dict(zip(detector.classes, cuts, strict=False)).get(name, min(cuts)) for name in val.classes])
    if not detections:
        predictor = detector.predictor
        note_range([] if predictor.raw_pixels else val.images, predictor.pixel_range)
        detections = detect_all(predictor, val, tile)
        if tile is None:
            note_if_shrunk(predictor, largest := val.images[val.sizes.max(axis=1).argmax()], largest.path)
    results = collect(val, detections)
    scores = {each: evaluate(results, each, score_threshold=cut) for each in detector.iou_types if val.objects}
    return Run(detector.checkpoint, val, detections, results, scores)


def category_ids(classes: Sequence[str]) -> tuple[int, ...]:
    """Where no annotation file gives them: COCO's own for its 80 classes, and otherwise from 1."""
    is_coco = len(classes) == len(COCO_IDS) and (classes[0], classes[-1]) == ("person", "toothbrush")
    return tuple(COCO_IDS if is_coco else range(1, len(classes) + 1))


def label_map(classes: Sequence[str], dataset: Dataset) -> np.ndarray:
    """For each of a model's classes, the data set's label of that name, or -1 where it has no such class."""
    positions = match_names(dataset.classes, classes)
    label_at = {position: label for label, position in enumerate(positions)}
    labels = np.array([label_at.get(position, -1) for position in range(len(classes))])
    left_out = [name for name, label in zip(classes, labels, strict=True) if label < 0]
    # With no objects to go by, a class that is spelt otherwise shows as one too many on each side.
    needed = np.unique(dataset.objects.labels) if dataset.objects or not left_out else range(len(positions))
    if unknown := [dataset.classes[label] for label in needed if positions[label] is None]:
        raise UserError(
            f"The checkpoint was trained on other classes ({listed(left_out or classes)}) than {dataset.path} "
            f"has ({listed(unknown)}): spell the same class alike in both, or train on these classes first."
        )
    if left_out:
        note(f"{dataset.path} lacks the checkpoint's classes {listed(left_out)}, so those detections are left out.")
    return labels


def relabel(found: Detections, labels: np.ndarray) -> Detections:
    labels = labels[found.labels]
    return found._replace(labels=labels).select(labels >= 0)


def detect_all(predictor: Predictor, dataset: Dataset, tile: int | None = None) -> list[Detections]:
    """Detections for each image, with the data set's labels. Processes share the images, and none is seen twice."""
    labels, count = label_map(predictor.classes, dataset), distributed.count()
    mine = dataset.images[distributed.rank() :: count]
    found = track(predict_in_tiles(predictor, mine, tile), "Testing", len(mine))
    shares = distributed.gather([relabel(each, labels) for each in found])
    return [shares[index % count][index // count] for index in range(len(dataset.images))]
