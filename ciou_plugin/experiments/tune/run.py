"""Tuning from start to end: one pass of the network, the search, and the files that it leaves."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.layout import DataSpec
from ciou_plugin.data.records import Detections
from ciou_plugin.engine import folders, jobs
from ciou_plugin.engine.adapt import check_destination
from ciou_plugin.engine.scoring import detect_all, label_map
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.metrics import check_settings
from ciou_plugin.evaluation.results import Results, collect
from ciou_plugin.experiments.tune import summary
from ciou_plugin.experiments.tune.replay import Replay
from ciou_plugin.experiments.tune.search import FOLDS, Metric, Search, grid, search
from ciou_plugin.experiments.tune.summary import Tuning
from ciou_plugin.files import write_stored
from ciou_plugin.hosts.discovery import open_host
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.ops.options import NMSOptions, plain_nms
from ciou_plugin.progress import note, track

FEWEST_IMAGES = 2 * FOLDS


def tune(
    job: Job, weights: str, spec: DataSpec, work_dir: Path | None, output: Path | None, metric: Metric = "ap"
) -> Tuning:
    check_settings(job.max_dets, None)
    host, name = open_host(job.config), Path(job.config).stem
    if output is not None:
        check_destination(job, output)
    folders.refuse_if_used(work_dir)
    folders.check_writable(work_dir or jobs.WORK_DIRS)
    jobs.nms_pair(job)  # refuses a detector with no NMS
    checkpoint = jobs.find_checkpoint(job, weights)
    dataset = jobs.load_val(job, spec)
    if (labelled := len(np.unique(dataset.groups[dataset.objects.image]))) < FEWEST_IMAGES:
        raise UserError(
            f"{dataset.path} has objects in only {labelled} images or groups: tuning needs {FEWEST_IMAGES}."
        )
    job = jobs.with_cap(job, dataset)
    jobs.announce(job)

    job, replay, classes = _run_network(job, checkpoint, dataset, metric)
    site = jobs.describe(job).detector.final
    assert site is not None
    threshold = site.stock_threshold or NMSOptions().iou_threshold
    options = grid(threshold) + ([replace(site.ours, max_num=None, min_score=None)] if site.ours else [])
    stock = plain_nms(threshold) if site.stock == "nms" else _real_results(job, "stock", checkpoint, replay)
    found = search(replay, list(dict.fromkeys(options)), stock, metric)
    row, mask_ap = _row_to_write(job, checkpoint, replay, found)
    chosen = _in_config(found.settings[row], replay, found.cuts[row])
    scores = replay.score(replay.results(chosen), found.cuts[row])

    folder = folders.fresh(work_dir, jobs.WORK_DIRS / f"tune_{name}")
    output = output or folder / f"{name}_tuned{host.suffixes(job.config)[0]}"
    tuning = Tuning(found, row, chosen, scores, mask_ap, output, folder / "tuning.png")
    host.adapt(job.swapped(nms=chosen), output, classes)
    summary.plot(found, tuning.plot)
    write_stored(folder / "tuning.json", summary.as_json(tuning))
    return tuning


def _run_network(job: Job, checkpoint: Path, dataset: Dataset, metric: Metric) -> tuple[Job, Replay, tuple[str, ...]]:
    """Returns the job under the threshold that all rows share, its candidates, and the checkpoint's classes."""
    settings = jobs.describe(job).detector
    min_score = settings.min_score if metric == "ap" else None  # the other metrics choose a new one
    if min_score is not None and min_score < (settings.score_threshold or 0):
        note(f"The config's min_score lets our NMS return scores from {min_score:g}, so every NMS gets that threshold.")
        job = job.swapped(score_threshold=min_score)
        settings = jobs.describe(job).detector
    detector = jobs.load_detector(job.swapped(nms="ours"), checkpoint, dataset.classes)
    labels = label_map(detector, dataset)
    candidates = list(track(detector.candidates(dataset.images), len(dataset.images), "Running the network"))
    if not any(len(each.scores) for each in candidates):
        raise UserError(f"{checkpoint} finds no box in any image, so there is nothing to tune: train it for longer.")
    max_num, soft_nms = settings.final.max_num if settings.final else None, open_host(job.config).soft_nms
    replay = Replay(
        dataset,
        candidates,
        labels,
        settings.score_threshold,
        max_num=max_num,
        min_score=min_score,
        soft_nms=soft_nms,
        max_dets=job.max_dets,
    )
    return job, replay, detector.classes


def _in_config(setting: Any, replay: Replay, cut: float | None = None) -> NMSOptions:
    return replace(setting, max_num=replay.max_num, min_score=replay.min_score if cut is None else cut)


def _real_results(job: Job, nms: Any, checkpoint: Path, replay: Replay) -> Results:
    """From another pass of the network: for an NMS that cannot be replayed, and for masks."""
    job, dataset = job.swapped(nms=nms, score_threshold=replay.score_threshold), replay.dataset
    found: list[Detections] = detect_all(jobs.load_detector(job, checkpoint, dataset.classes), dataset)
    lowest = -np.inf if replay.min_score is None else np.float32(replay.min_score)
    return collect(dataset, [each.select(each.scores > lowest) for each in found])


def _row_to_write(job: Job, checkpoint: Path, replay: Replay, found: Search) -> tuple[str, dict[str, float]]:
    """The tuned setting or, if it costs mask AP, the next that does not. Also the mask AP of each that was scored."""
    if "segm" not in jobs.describe(job).iou_types:
        return "tuned", {}

    def mask_ap(nms: Any) -> float:
        return replay.score(_real_results(job, nms, checkpoint, replay), iou_type="segm").summary["AP"] or 0.0

    note("Masks cannot be replayed, so the network runs again for their AP.")
    scored = {"stock": mask_ap("stock")}
    for row in ("tuned", "default", "plain"):
        scored[row] = mask_ap(_in_config(found.settings[row], replay))
        if scored[row] >= scored["stock"]:
            return row, scored
    if "stock" not in found.settings:
        raise UserError("Every setting that was tried lowers mask AP against the config's own NMS: keep that one.")
    return "stock", scored
