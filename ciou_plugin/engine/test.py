"""Testing a checkpoint of either host, or an exported model: detections on a split, their scores and their files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.engine import jobs, outputs, processes, workdir
from ciou_plugin.engine.folders import check_folder, create_new
from ciou_plugin.engine.onnx_detector import OnnxDetector, open_session
from ciou_plugin.engine.scoring import detect_all, score
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.matches import COCO_CAP, detection_cap
from ciou_plugin.evaluation.metrics import Scores, check_settings, scores_as_json
from ciou_plugin.evaluation.results import Results, collect, write_results
from ciou_plugin.files import write_stored
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.protocol import Detector, Job
from ciou_plugin.progress import note


@dataclass(frozen=True)
class Outcome:
    checkpoint: Path
    detections: Sequence[Detections]  # for each image
    results: Results
    scores: dict[IouType, Scores]  # empty for a split with no labels
    work_dir: Path | None = None
    best: Outcome | None = None  # of a training run that has kept its best checkpoint beside the last


@dataclass(frozen=True)
class Request:
    """What `ciou test` is asked for, beside the model and the data."""

    work_dir: Path | None = None
    predictions: Path | None = None
    pictures: Path | None = None
    max_dets: int | None = None
    score_threshold: float | None = None  # of the operating point


def run_test(job: Job, checkpoint: str | Path, spec: DataSpec, request: Request) -> Outcome | None:
    """Of several processes, only the first returns the outcome."""
    job = replace(job, max_dets=request.max_dets)
    _check(request)
    with processes.joined():
        weights = jobs.find_checkpoint(job, checkpoint)
        folder = request.work_dir or default_test_folder(job)
        check_folder(folder)
        job = jobs.down_to(job, request.score_threshold)
        jobs.announce(job)
        val = distributed.first_then_others(lambda: jobs.load_val(job, spec, unlabelled=True))
        jobs.announce_cap(job, val)
        job = jobs.with_cap(job, val)
        detector = jobs.load_detector(job, weights, val.classes)
        val = _with_categories(val, detector)
        outcome = save(
            score_detections(job, weights, detect_all(detector, val), val, request.score_threshold),
            val,
            _own_folder(folder),
        )
        distributed.on_first(lambda: _write_extras(outcome, val, request))
        return outcome if distributed.rank() == 0 else None


def run_exported(model: Path, spec: DataSpec, request: Request) -> Outcome:
    _check(request)
    folder = request.work_dir or jobs.WORK_DIRS / model.stem
    check_folder(folder)
    detector = open_exported(model, request.score_threshold)
    val = read_dataset(find_split(spec, "val"), masks="segm" in detector.iou_types, unlabelled=True)
    val = _with_categories(val, detector)
    wanted = request.max_dets or detection_cap(val)
    if wanted > COCO_CAP and (cap := exported_setting(model, "max_detections")) and cap < wanted:
        note(f"{model} returns at most {cap} detections, and the data call for {wanted}: export it with a higher cap.")
    outcome = _outcome(
        model, detect_all(detector, val), val, detector.iou_types, request.max_dets, request.score_threshold
    )
    _write_extras(outcome := save(outcome, val, _own_folder(folder)), val, request)
    return outcome


def open_exported(model: Path, score_threshold: float | None) -> OnnxDetector:
    detector = OnnxDetector(model)
    lowest = 0 if score_threshold is None else exported_setting(model, "score_threshold") or 0
    if (score_threshold or 0) < lowest:
        raise UserError(
            f"--score-thr is {score_threshold:g}, but {model} returns scores from {lowest:g} only: "
            "give a higher one, or export it again with a lower threshold."
        )
    note("Running on the CPU, in ONNX Runtime.")
    return detector


def exported_setting(model: Path, name: str) -> float | None:
    return json.loads(open_session(model).get_modelmeta().custom_metadata_map.get(name, "null"))


def default_test_folder(job: Job) -> Path:
    """Inside the config's own work folder, if it has one, which stays free for training."""
    own = jobs.describe(job).work_dir
    return own / "test" if own else jobs.default_folder(job)


def score_checkpoint(job: Job, checkpoint: Path, val: Dataset, work_dir: Path | None) -> Outcome:
    """Score a checkpoint. Its files go to `work_dir`, if any, or to a new folder there if that holds results."""
    job = jobs.with_cap(job, val)
    outcome = score_detections(job, checkpoint, detect_all(jobs.load_detector(job, checkpoint, val.classes), val), val)
    return outcome if work_dir is None else save(outcome, val, _own_folder(work_dir))


def score_detections(
    job: Job, checkpoint: Path, detections: Sequence[Detections], val: Dataset, score_threshold: float | None = None
) -> Outcome:
    about = jobs.describe(job)
    if score_threshold is None:
        score_threshold = about.detector.operating_threshold
    return _outcome(checkpoint, detections, val, about.iou_types, job.max_dets, score_threshold)


def _outcome(
    checkpoint: Path,
    detections: Sequence[Detections],
    val: Dataset,
    iou_types: Sequence[IouType],
    max_dets: int | None,
    score_threshold: float | None,
) -> Outcome:
    results = collect(val, detections)
    scores = score(val, results, iou_types, max_dets, score_threshold) if val.labelled else {}
    return Outcome(checkpoint, detections, results, scores)


def save(outcome: Outcome, val: Dataset, folder: Path) -> Outcome:
    def write() -> None:
        write_results(outcome.results, folder / workdir.RESULTS)
        if outcome.scores:
            best = {"best": _as_stored(outcome.best)} if outcome.best else {}
            metrics = {**_as_stored(outcome), "annotations": str(val.path.resolve()), **best}
            write_stored(folder / workdir.METRICS, metrics)

    distributed.on_first(write)
    return replace(outcome, work_dir=folder)


def _as_stored(outcome: Outcome) -> dict[str, object]:
    return {**scores_as_json(outcome.scores), "checkpoint": str(outcome.checkpoint.resolve())}


def _check(request: Request) -> None:
    check_settings(request.max_dets, request.score_threshold)
    outputs.check_destinations(request.predictions, request.pictures)


def _own_folder(given: Path) -> Path:
    return distributed.on_first(lambda: create_new(given / "test") if workdir.in_use(given) else given)


def _with_categories(val: Dataset, detector: Detector) -> Dataset:
    """A bare list of images takes the detector's classes."""
    if val.classes:
        return val
    ids = outputs.category_ids(detector.classes)
    note(f"{val.path} lists no categories, so the model's classes get the ids from {ids[0]} to {ids[-1]}, in order.")
    return replace(val, classes=detector.classes, category_ids=ids)


def _write_extras(outcome: Outcome, val: Dataset, request: Request) -> None:
    if request.predictions is not None and request.predictions.suffix == ".json":
        write_results(outcome.results, request.predictions)
    elif request.predictions is not None:
        outputs.write_pickle(outcome.detections, val, request.predictions)
    if request.pictures is not None:
        outputs.write_pictures(outcome.detections, val, request.pictures)
