"""Training one job, the same way for either host."""

from __future__ import annotations

import glob
from contextlib import ExitStack
from pathlib import Path

from ciou_plugin.data.dataset import Dataset, fingerprint, write_clean
from ciou_plugin.data.fingerprints import fingerprint_matches
from ciou_plugin.engine import workdir
from ciou_plugin.engine.folders import create_new
from ciou_plugin.engine.jobs import (
    Outcome,
    default_folder,
    describe,
    existing_checkpoint,
    finish,
    load_detector,
    with_cap,
)
from ciou_plugin.engine.monitor import TrainingMonitor
from ciou_plugin.engine.scoring import detect_all
from ciou_plugin.errors import UserError
from ciou_plugin.hosts import checkpoints, distributed
from ciou_plugin.hosts.discovery import open_host
from ciou_plugin.hosts.protocol import Job, Training
from ciou_plugin.progress import Bar, note


def train_job(
    job: Job,
    splits: tuple[Dataset, Dataset],
    work_dir: Path | None,
    *,
    seed: int | None = None,
    resume: bool | Path = False,
    amp: bool = False,
) -> Outcome:
    """Train, then score the final checkpoint. `resume` continues the folder's own run, or starts from a checkpoint."""
    about, (train_set, val_set) = describe(job), splits
    job = with_cap(job, val_set)
    seed = seed if seed is not None else about.seed or 0
    start = existing_checkpoint(resume) if isinstance(resume, Path) else None
    with ExitStack() as held:

        def prepare() -> Path:
            data = _fingerprints(splits, work_dir or about.work_dir, default_folder(job), bool(resume))
            record = workdir.Record(about.text, data, seed, amp, distributed.count(), about.versions)
            folder = work_dir or about.work_dir or _choose_folder(job, record, resume is True)
            own_checkpoint = start is not None and start.resolve().parent == folder.resolve()
            held.enter_context(workdir.claim(folder, record, resume is True or own_checkpoint))
            _set_start(folder, start, bool(resume))
            write_clean(train_set, folder / "clean_data" / "train.json")
            write_clean(val_set, folder / "clean_data" / "val.json")
            return folder

        folder = distributed.on_first(prepare)
        note(
            f"Training on {len(train_set.images)} images of {len(train_set.classes)} classes, seed {seed}, in {folder}"
        )
        with Bar("Training") as bar:
            monitor = TrainingMonitor(folder, val_set, about.iou_types, bar, amp, job.max_dets)
            clean = folder.resolve() / "clean_data"
            training = Training(
                work_dir=clean.parent,
                train=clean / "train.json",
                val=clean / "val.json",
                classes=train_set.classes,
                seed=seed,
                monitor=monitor,
                resume=bool(resume),
                amp=amp,
                polygons=_all_polygons(train_set),
                images=[*train_set.images, *val_set.images],
            )
            checkpoint = open_host(job.config).train(job, training)
        checkpoint = distributed.gather(checkpoint)[0]  # the first process has now written it
        detections = detect_all(load_detector(job, checkpoint, val_set.classes), val_set)  # as a later test will
        return finish(job, checkpoint, detections, val_set, folder)


def _fingerprints(splits: tuple[Dataset, Dataset], folder: Path | None, base: Path, resume: bool) -> str:
    """As a run that may be resumed has stored them, if they are of these data: it may be from an earlier release."""
    folders = [folder] if folder else [base, *base.parent.glob(f"{glob.escape(base.name)}_[0-9]*")]
    stored = {record.data for record in map(workdir.read_record, folders if resume else ()) if record}
    own = " ".join(map(fingerprint, splits))
    return own if own in stored else next((each for each in stored if fingerprint_matches(each, *splits)), own)


def _all_polygons(dataset: Dataset) -> bool:
    """Crowds aside, which are never trained on. Masks are held as JSON, in which polygons are a list."""
    pairs = zip(dataset.objects.masks or (), dataset.objects.crowd, strict=False)
    return all(crowd or memoryview(mask)[:1] == b"[" for mask, crowd in pairs)


def _choose_folder(job: Job, record: workdir.Record, resume: bool) -> Path:
    base = default_folder(job)
    return workdir.find_resumable(base, record) if resume else create_new(base)


def _set_start(folder: Path, start: Path | None, resume: bool) -> None:
    last = checkpoints.find_last(folder)
    if start is not None and last is not None and not start.samefile(last):
        raise UserError(f"Going on from {start} would write over later checkpoints in {folder}: add a new --work-dir.")
    if start is not None:
        checkpoints.mark_last(folder, start)
    if last is not None and not last.is_file():
        raise UserError(f"{last} is gone: name another with --resume CHECKPOINT, and add a new --work-dir.")
    if resume:
        note(f"Resuming from {start or last}" if start or last else f"{folder} has no checkpoint yet: starting afresh.")
