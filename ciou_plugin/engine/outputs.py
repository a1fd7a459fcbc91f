"""The outputs that a test or a detection may be asked for: files of predictions, and pictures."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.evaluation.conventions import COCO_IDS
from ciou_plugin.evaluation.matches import match
from ciou_plugin.evaluation.metrics import Scores
from ciou_plugin.evaluation.mistakes import confusion_matrix
from ciou_plugin.evaluation.operating_point import rank
from ciou_plugin.evaluation.results import Results
from ciou_plugin.files import replacing
from ciou_plugin.progress import note, track

SHOWN_FROM_SCORE = 0.3
PICKLES = ".pkl", ".pickle"


def category_ids(classes: Sequence[str]) -> tuple[int, ...]:
    """Where no annotation file gives them: COCO's own for its 80 classes, and otherwise from 1."""
    is_coco = len(classes) == len(COCO_IDS) and (classes[0], classes[-1]) == ("person", "toothbrush")
    return tuple(COCO_IDS if is_coco else range(1, len(classes) + 1))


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


def write_pictures(detections: Sequence[Detections], dataset: Dataset, folder: Path, cut: float) -> None:
    """One picture an image, numbered, since images in different folders may share a name."""
    from ciou_plugin.reporting.drawing import draw

    folder.mkdir(parents=True, exist_ok=True)
    pairs = track(zip(dataset.images, detections, strict=True), "Drawing", len(dataset.images))
    for number, (image, found) in enumerate(pairs, start=1):
        picture = draw(image, found.select(found.scores >= cut), dataset.classes)
        picture.save(folder / f"{number}_{image.path.stem}.jpg")


def write_plots(results: Results, scores: Mapping[IouType, Scores], folder: Path) -> dict[str, list[str]]:
    """Returns their entry among the metrics."""
    from ciou_plugin.reporting import plots

    if not scores:
        note("The split has no labels, so `plots` has nothing to draw.")
    dataset, paths = results.dataset, list[Path]()
    for iou_type, each in scores.items():
        [matches] = match(dataset, results, iou_type, max_dets=each.max_dets)
        cut = each.operating_point.score_threshold
        if not paths:  # one matrix is enough, as it is of boxes
            paths.append(folder / "confusion.png")
            plots.confusion(paths[-1], confusion_matrix(dataset, results, cut), dataset.classes)
        paths.append(folder / f"precision_recall_{iou_type}.png")
        plots.precision_recall(paths[-1], rank(matches), dataset.classes, cut)
    return {"plots": list(map(str, paths))}
