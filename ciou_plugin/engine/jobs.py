"""What every command needs of a job: its description, its data, and its detector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.layout import DataSpec, Split, find_split
from ciou_plugin.data.records import Source
from ciou_plugin.data.splits import read_splits
from ciou_plugin.engine.devices import device_in_words
from ciou_plugin.engine.weights import find_weights
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.matches import COCO_CAP, detection_cap
from ciou_plugin.hosts.discovery import open_host
from ciou_plugin.hosts.keys import refuse_lost_options
from ciou_plugin.hosts.protocol import Description, Detector, Job
from ciou_plugin.hosts.swap import down_to_score, paired
from ciou_plugin.progress import note

WORK_DIRS = Path("work_dirs")
_VERBS = {"train": "train", "val": "score"}


def describe(job: Job) -> Description:
    return open_host(job.config).describe(job)


def announce(job: Job) -> None:
    """Say what the job changes in its config, and on which device it runs."""
    about = describe(job)
    refuse_lost_options(about.lost_options)
    for line in (*about.changes, f"Running on {device_in_words(about.device)}."):
        note(line)


def _is_named(spec: DataSpec, split: Split) -> bool:
    return spec.folder is not None or getattr(spec, f"{split}_annotations") is not None


def _sources(job: Job, spec: DataSpec, split: Split, own: Sequence[Source | None]) -> list[Source]:
    """Those that `spec` names for this split, or else the config's own."""
    if _is_named(spec, split):
        return [find_split(spec, split)]
    name, images, sources = Path(job.config).name, getattr(spec, f"{split}_images"), list(filter(None, own))
    if not sources:
        raise UserError(
            f"{name} names no COCO files to {_VERBS[split]} on, or reads them in a way of its own: pass --data DIR."
        )
    for source in sources:
        if not source.annotations.is_file():
            raise UserError(
                f"{name} expects {source.annotations}, which does not exist: "
                "pass --data DIR, or get COCO with `ciou data download`."
            )
    return [replace(each, images=images or each.images, group_pattern=spec.group_pattern) for each in sources]


def load_splits(job: Job, spec: DataSpec) -> tuple[Dataset, Dataset]:
    """The checked training and validation data. The config's classes go with the config's training data."""
    about = describe(job)
    train, [val] = _sources(job, spec, "train", about.train), _sources(job, spec, "val", [about.val])
    masks = about.trains_on_masks or "segm" in about.iou_types
    return read_splits(train, val, classes=None if _is_named(spec, "train") else about.classes, masks=masks)


def load_val(job: Job, spec: DataSpec, unlabelled: bool = False) -> Dataset:
    about = describe(job)
    [source] = _sources(job, spec, "val", [about.test or about.val])
    classes = None if _is_named(spec, "val") else about.classes
    return read_dataset(source, classes=classes, masks="segm" in about.iou_types, unlabelled=unlabelled)


def with_cap(job: Job, val: Dataset) -> Job:
    """The job with a detector that returns as many detections as count on these data."""
    cap = job.max_dets or detection_cap(val)
    return job.swapped(max_detections=cap) if cap > COCO_CAP else job


def announce_cap(job: Job, val: Dataset) -> None:
    """Say which of the detector's limits these data raise, and which cannot rise."""
    said = describe(job).changes
    for line in describe(with_cap(job, val)).changes:
        if line not in said:
            note(line)


def down_to(job: Job, score: float | None) -> Job:
    """The job with a detector that returns scores as low as this one."""
    return replace(job, swap=down_to_score(describe(job).detector, job.swap, score))


def nms_pair(job: Job) -> tuple[Job, Job]:
    """The job with the stock NMS and with ours, under one threshold and cap. Ours keeps the config's settings."""
    stock, ours = paired(describe(job).detector, job.swap)
    return replace(job, swap=stock), replace(job, swap=ours)


def find_checkpoint(job: Job, checkpoint: str | Path) -> Path:
    """The file that a path, a web address or `zoo` stands for."""
    return find_weights(job.config, checkpoint)


def load_detector(job: Job, checkpoint: Path, classes: Sequence[str] | None) -> Detector:
    return open_host(job.config).load(job, find_checkpoint(job, checkpoint), classes)


def default_folder(job: Job) -> Path:
    return WORK_DIRS / Path(job.config).stem
