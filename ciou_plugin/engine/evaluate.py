"""Scoring a detector, or detections that were made elsewhere."""

import pickle
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.layout import DataSpec, find_ground_truth, find_split
from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.engine import processes, workdir
from ciou_plugin.engine.data import as_path, data_spec, load_val, note_read
from ciou_plugin.engine.folders import WORK_DIRS, check_folder, fresh, refuse_if_used
from ciou_plugin.engine.scoring import SHOWN_FROM_SCORE, Run, label_map, relabel, score_detector
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation import metrics
from ciou_plugin.evaluation.conventions import find_by_name
from ciou_plugin.evaluation.matches import match
from ciou_plugin.evaluation.mistakes import confusion_matrix
from ciou_plugin.evaluation.operating_point import rank
from ciou_plugin.evaluation.results import Results, collect, read_results, write_results
from ciou_plugin.files import check_new_file, replacing
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.config import PathLike
from ciou_plugin.ops.checks import check_score
from ciou_plugin.progress import note, track


def evaluate(
    model: Any,
    data: PathLike | None = None,
    *,
    split: str = "val",
    val_annotations: PathLike | None = None,
    val_images: PathLike | None = None,
    max_dets: int | None = None,
    score_thr: float | None = None,
    iou_type: IouType | None = None,
    box_format: str | None = None,
    image_ids: str | None = None,
    category_ids: str | None = None,
    work_dir: PathLike | Literal[True] | None = None,
    out: PathLike | None = None,
    show_dir: PathLike | None = None,
    plots: bool = False,
    tile: int | None = None,
    gpus: int = 1,
    launcher: str | None = None,
    **loading: Any,
) -> dict[str, Any]:
    """COCO's AP and AR, as fractions, with the figures of each class and the operating point.

    Args:
        model: A `Detector`, or what `load` takes, with its keywords in `loading`. Or else detections: a COCO results
            file, a list of its records, or `Detections` in a mapping by image id or file name. Unless `predict`
            made them, their labels index the data's classes.
        data: A COCO, YOLO or Pascal VOC folder, or a data.yaml. By default the config's own data.
        split: "val", "test" or "train".
        val_annotations, val_images: The split's annotations and folder of images, where `data` does not show them.
        max_dets: The cap on an image's detections. By default 100, or more for dense data.
        score_thr: The score of the operating point. By default the config's cut, or else that of the best F1.
        iou_type: Whether to score the "bbox" or the "segm" of detections. A detector's are both scored.
        box_format: How results write a box: "xywh", "xyxy" or "cxcywh", with an "n" added for fractions.
        image_ids, category_ids: What their ids are: "ids" or "names"; for classes also "from-0", "from-1" or "coco".
        work_dir: Where to save metrics.json and results.json. True takes a new folder in work_dirs.
        out, show_dir: A file for the detections, and a folder for pictures of them.
        plots: Also draw precision-recall curves and a confusion matrix into `work_dir`, by default a new one.
        tile: Slice large images into tiles of this many pixels.
        gpus, launcher: How many processes to start here, and the launcher that must have started this one.

    >>> evaluate(detector, "my_data", split="test")["bbox"]["AP"]
    """
    check_score("`score_thr`", score_thr or 0)
    spec = data_spec(data, max_dets=max_dets, val_annotations=val_annotations, val_images=val_images)
    conventions = {"box_format": box_format, "image_ids": image_ids, "category_ids": category_ids}
    is_file = isinstance(model, str | Path) and (iou_type or str(model).endswith(".json"))
    if is_file or isinstance(model, list | tuple | Mapping):
        unused = dict(loading, out=out, show_dir=show_dir, tile=tile, gpus=gpus > 1, launcher=launcher)
        unused["work_dir"] = not plots and work_dir
        for name in filter(unused.get, unused):
            raise UserError(f"`{name}` has no effect on detections that are already made: drop it.")
        named = as_path(None if work_dir is True else work_dir)
        refuse_if_used(named)
        results = _read_detections(model, spec, split, iou_type == "segm", conventions)
        iou_type = iou_type or "bbox"
        scores = {iou_type: metrics.evaluate(results, iou_type, score_threshold=score_thr)}
        drawn = _write_plots(results, scores, fresh(named, WORK_DIRS / "eval")) if plots else {}
        return metrics.scores_as_json(scores) | drawn
    from ciou_plugin.engine.detector import as_detector, is_exported  # scoring a results file needs no Pillow

    for name, value in {"iou_type": iou_type, **conventions}.items():
        if value:
            raise UserError(f"`{name}` has no effect on a detector, only on results that are already made: drop it.")
    predictions, pictures = as_path(out), as_path(show_dir)
    check_new_file("out", predictions, ".json", ".pkl", ".pickle")
    if predictions and predictions.suffix.lower() != ".json" and not find_spec("torch"):
        raise UserError(f"{predictions} would hold tensors, and torch is not installed: end its name with .json.")
    refuse_if_used(pictures, "show_dir")
    work_dir = work_dir or plots or None
    if is_exported(getattr(model, "checkpoint", model)) and (gpus > 1 or launcher):
        raise UserError("An ONNX file runs in one process, on the CPU: drop `gpus` and `launcher`.")

    def work() -> dict[str, Any]:
        detector = as_detector(model, **loading).down_to(score_thr)
        own = detector.config and detector.config.summary.work_dir  # which stays free for training
        folder = (own / "test" if own else WORK_DIRS / detector.name) if work_dir is True else as_path(work_dir)
        check_folder(folder)
        detector.announce()
        if config := detector.config:
            val = distributed.first_then_others(lambda: load_val(config, spec, split, unlabelled=True))
        else:
            val = read_dataset(find_split(spec, split), masks="segm" in detector.iou_types, unlabelled=True)
        run = score_detector(detector, val, score_thr, tile=tile)
        if folder:
            run = run.saved(distributed.on_first(lambda: workdir.free_for_test(folder)))

        def write_extras() -> dict[str, Any]:
            if predictions:
                _write_predictions(run, predictions)
            if pictures:
                cut = min(detector.cuts, default=SHOWN_FROM_SCORE) if score_thr is None else score_thr
                _write_pictures(run, pictures, cut)
            return _write_plots(run.results, run.scores, run.work_dir) if plots and run.work_dir else {}

        drawn = distributed.on_first(write_extras)
        return run.metrics | drawn | ({"results": str(predictions)} if predictions and not run.scores else {})

    return processes.in_each(work, gpus, launcher, loading.get("device") or getattr(model, "device", None))


def _read_detections(found: Any, spec: DataSpec, split: str, masks: bool, conventions: dict[str, Any]) -> Results:
    folder = None if spec.val_annotations else spec.folder
    source = spec.source(find_ground_truth(folder, split)) if folder else find_split(spec, split)
    dataset = read_dataset(source, masks=masks, check_images=False)
    if any(facts.width for facts in dataset.facts):  # YOLO labels, which are found through their images' folder
        note_read(dataset)
    if isinstance(found, str | Path):
        return read_results(Path(found).expanduser(), dataset, **conventions)
    if isinstance(found, Sequence) and all(isinstance(each, Mapping) for each in found):
        return read_results(list(found), dataset, **conventions)
    if any(conventions.values()):
        raise UserError("`Detections` hold corners and labels: drop `box_format`, `image_ids` and `category_ids`.")
    return collect(dataset, _in_order(found, dataset))


def _in_order(found: Sequence[Any] | Mapping[Any, Any], dataset: Dataset) -> list[Detections]:
    """Detections for each of the data's images, with the data's labels."""
    if not (isinstance(found, Mapping) and all(isinstance(each, Detections) for each in found.values())):
        raise UserError("Detections must name their images: pass dict(zip(paths, found)), or COCO's result records.")
    by_id = {image_id: row for row, image_id in enumerate(dataset.image_ids)}
    by_name = find_by_name(dataset, list(map(str, found))).tolist()
    labels_for = cache(lambda classes: label_map(classes, dataset))
    ordered = {}
    for (key, each), named in zip(found.items(), by_name, strict=True):
        row = by_id.get(key, named if isinstance(key, str | Path) else -1)
        if row < 0 or row in ordered:
            cause = f"{key} is no image" if row < 0 else "Two keys name one image"
            raise UserError(f"{cause} of {dataset.path}: give each image's detections under its id or its file name.")
        known = labels_for(each.classes or dataset.classes)
        boxes, scores, labels = np.reshape(each.boxes, (-1, 4)), np.asarray(each.scores), np.asarray(each.labels, int)
        if not len(boxes) == len(scores) == len(labels) or not np.isin(labels, range(len(known))).all():
            raise UserError(f"Each box of {dataset.names[row]} needs a score, and a label from 0 to {len(known) - 1}.")
        ordered[row] = relabel(Detections(boxes, scores, labels, each.rles), known)
    nothing = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    return [ordered.get(row, nothing) for row in by_id.values()]


def _write_predictions(run: Run, path: Path) -> None:
    """As COCO results, or else as the pickle that MMDetection's analysis tools read."""
    if path.suffix.lower() == ".json":
        write_results(run.results, path)
        return
    import torch

    samples = []
    for image_id, image, found in zip(run.dataset.image_ids, run.dataset.images, run.detections, strict=True):
        instances: dict = dict(zip(("bboxes", "scores", "labels"), map(torch.from_numpy, found[:3]), strict=True))
        if found.rles is not None:
            instances["masks"] = found.rles
        about = {"img_id": image_id, "img_path": str(image.path), "ori_shape": (image.height, image.width)}
        samples.append({**about, "pred_instances": instances})
    with replacing(path) as draft:
        draft.write_bytes(pickle.dumps(samples))


def _write_pictures(run: Run, folder: Path, cut: float) -> None:
    """One picture an image, numbered, since images in different folders may share a name."""
    from ciou_plugin.reporting.drawing import draw

    folder.mkdir(parents=True, exist_ok=True)
    pairs = zip(track(run.dataset.images, "Drawing"), run.detections, strict=True)
    for number, (image, found) in enumerate(pairs, start=1):
        picture = draw(image, found.select(found.scores >= cut), run.dataset.classes)
        picture.save(folder / f"{number}_{image.path.stem}.jpg")


def _write_plots(results: Results, scores: dict[IouType, metrics.Scores], folder: Path) -> dict[str, list[str]]:
    """Returns their entry among the metrics."""
    from ciou_plugin.reporting import plots

    if not scores:
        note("The split has no labels, so `plots` has nothing to draw.")
    classes, paths = results.dataset.classes, list[Path]()
    for iou_type, each in scores.items():
        [matches] = match(results, iou_type)
        cut = each.operating_point.score_threshold
        if not paths:  # one matrix is enough, as it is of boxes
            paths.append(folder / "confusion.png")
            plots.confusion(paths[-1], confusion_matrix(results, cut), classes)
        paths.append(folder / f"precision_recall_{iou_type}.png")
        plots.precision_recall(paths[-1], rank(matches), classes, cut)
    return {"plots": list(map(str, paths))}
