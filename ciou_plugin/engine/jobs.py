"""Training and testing one job, the same way for either host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import Detections, IouType, Source
from ciou_plugin.data.splits import read_splits
from ciou_plugin.engine import workdir
from ciou_plugin.engine.scoring import score
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.matches import COCO_CAP, detection_cap
from ciou_plugin.evaluation.metrics import Scores, scores_as_json
from ciou_plugin.evaluation.results import Results, collect, write_results
from ciou_plugin.files import write_stored
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.discovery import open_host
from ciou_plugin.hosts.keys import refuse_lost_options
from ciou_plugin.hosts.protocol import Description, Detector, Job
from ciou_plugin.progress import note

WORK_DIRS = Path("work_dirs")


@dataclass(frozen=True)
class Outcome:
    checkpoint: Path
    detections: Sequence[Detections]  # for each image
    results: Results
    scores: dict[IouType, Scores]
    work_dir: Path | None


def describe(job: Job) -> Description:
    return open_host(job.config).describe(job)


def announce_changes(job: Job) -> None:
    description = describe(job)
    refuse_lost_options(description.lost_options)
    for change in description.changes:
        note(change)


def _source(job: Job, spec: DataSpec, split: Literal["train", "val"], own: Source | None) -> Source:
    if spec != DataSpec():
        return find_split(spec, split)
    if own is None:
        raise UserError(f"{Path(job.config).name} names no COCO file to {_VERBS[split]} on: pass --data DIR.")
    if not own.annotations.is_file():
        raise UserError(
            f"{Path(job.config).name} expects {own.annotations}, which does not exist: "
            "pass --data DIR, or get COCO with `ciou data download`."
        )
    return own


_VERBS = {"train": "train", "val": "score"}


def load_splits(job: Job, spec: DataSpec) -> tuple[Dataset, Dataset]:
    """The checked training and validation data: those of `spec`, or the config's own where that is empty."""
    about = describe(job)
    sources = _source(job, spec, "train", about.train), _source(job, spec, "val", about.val)
    masks = about.trains_on_masks or "segm" in about.iou_types
    return read_splits(*sources, classes=about.classes if spec == DataSpec() else None, masks=masks)


def load_val(job: Job, spec: DataSpec) -> Dataset:
    about = describe(job)
    source = _source(job, spec, "val", about.test or about.val)
    return read_dataset(source, classes=about.classes if spec == DataSpec() else None, masks="segm" in about.iou_types)


def with_cap(job: Job, val: Dataset) -> Job:
    """The job with a detector that returns as many detections as count on these data."""
    cap = job.max_dets or detection_cap(val)
    return replace(job, swap=replace(job.swap, max_detections=cap)) if cap > COCO_CAP else job


def existing_checkpoint(checkpoint: Path) -> Path:
    if not checkpoint.is_file():
        raise UserError(
            f"The checkpoint {checkpoint} is not a file: give the path of a .pth or .pkl file on this disk."
        )
    return checkpoint


def load_detector(job: Job, checkpoint: Path, classes: Sequence[str] | None) -> Detector:
    return open_host(job.config).load(job, existing_checkpoint(checkpoint), classes)


def default_folder(job: Job) -> Path:
    return WORK_DIRS / Path(job.config).stem


def finish(
    job: Job,
    checkpoint: Path,
    detections: Sequence[Detections],
    val: Dataset,
    folder: Path | None,
    score_threshold: float | None = None,
) -> Outcome:
    about, results = describe(job), collect(val, detections)
    if score_threshold is None:
        score_threshold = about.detector.operating_threshold
    scores = score(val, results, about.iou_types, job.max_dets, score_threshold)

    def save() -> None:
        if folder is not None:
            write_results(results, folder / workdir.RESULTS)
            origin = {"checkpoint": str(checkpoint.resolve()), "annotations": str(val.path.resolve())}
            write_stored(folder / workdir.METRICS, {**scores_as_json(scores), **origin})

    distributed.on_first(save)
    return Outcome(checkpoint, detections, results, scores, folder)
