"""What a test may be asked for beside its scores: a file of predictions, pictures and plots."""

import pickle
from collections.abc import Mapping
from pathlib import Path

from ciou_plugin.data.records import IouType
from ciou_plugin.engine.scoring import Run
from ciou_plugin.evaluation.matches import match
from ciou_plugin.evaluation.metrics import Scores
from ciou_plugin.evaluation.mistakes import confusion_matrix
from ciou_plugin.evaluation.operating_point import rank
from ciou_plugin.evaluation.results import Results, write_results
from ciou_plugin.files import replacing
from ciou_plugin.progress import note, track


def write_predictions(run: Run, path: Path) -> None:
    """As COCO results, or else as the pickle that MMDetection's analysis tools read."""
    if path.suffix.lower() == ".json":
        write_results(run.results, path)
        return
    import torch

    samples = []
    for image_id, image, found in zip(run.dataset.image_ids, run.dataset.images, run.detections, strict=True):
        instances = dict(zip(("bboxes", "scores", "labels"), map(torch.from_numpy, found[:3]), strict=True))
        masks = {} if found.rles is None else {"masks": found.rles}
        about = {"img_id": image_id, "img_path": str(image.path), "ori_shape": (image.height, image.width)}
        samples.append({**about, "pred_instances": {**instances, **masks}})
    with replacing(path) as draft:
        draft.write_bytes(pickle.dumps(samples))


def write_pictures(run: Run, folder: Path, cut: float) -> None:
    """One picture an image, numbered, since images in different folders may share a name."""
    from ciou_plugin.reporting.drawing import draw

    folder.mkdir(parents=True, exist_ok=True)
    pairs = zip(track(run.dataset.images, "Drawing"), run.detections, strict=True)
    for number, (image, found) in enumerate(pairs, start=1):
        picture = draw(image, found.select(found.scores >= cut), run.dataset.classes)
        picture.save(folder / f"{number}_{image.path.stem}.jpg")


def write_plots(results: Results, scores: Mapping[IouType, Scores], folder: Path) -> dict[str, list[str]]:
    """Returns their entry among the metrics."""
    from ciou_plugin.reporting import plots

    if not scores:
        note("The split has no labels, so `plots` has nothing to draw.")
    classes, paths = results.dataset.classes, list[Path]()
    for iou_type, each in scores.items():
        [matches] = match(results, iou_type, max_dets=each.max_dets)
        cut = each.operating_point.score_threshold
        if not paths:  # one matrix is enough, as it is of boxes
            paths.append(folder / "confusion.png")
            plots.confusion(paths[-1], confusion_matrix(results, cut), classes)
        paths.append(folder / f"precision_recall_{iou_type}.png")
        plots.precision_recall(paths[-1], rank(matches), classes, cut)
    return {"plots": list(map(str, paths))}
