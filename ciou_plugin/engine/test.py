"""Scoring one checkpoint, the same way for either host."""

from __future__ import annotations

from pathlib import Path

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.engine import workdir
from ciou_plugin.engine.folders import create_new
from ciou_plugin.engine.jobs import (
    Outcome,
    default_folder,
    describe,
    finish,
    load_detector,
    with_cap,
)
from ciou_plugin.engine.scoring import detect_all
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.protocol import Job


def default_test_folder(job: Job) -> Path:
    """Inside the config's own work folder, if it has one, which stays free for training."""
    own = describe(job).work_dir
    return own / "test" if own else default_folder(job)


def score_checkpoint(
    job: Job, checkpoint: Path, val: Dataset, work_dir: Path | None, score_threshold: float | None = None
) -> Outcome:
    """Score a checkpoint. Its files go to `work_dir`, if any, or to a new folder there if that holds results."""
    job = with_cap(job, val)
    detections = detect_all(load_detector(job, checkpoint, val.classes), val)
    if work_dir is not None:
        given = work_dir
        work_dir = distributed.on_first(lambda: create_new(given / "test") if workdir.in_use(given) else given)
    return finish(job, checkpoint, detections, val, work_dir, score_threshold)
