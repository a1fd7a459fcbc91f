"""Training one job, the same way for either host."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from ciou_plugin.data.dataset import Dataset, fingerprint, write_clean
from ciou_plugin.engine import workdir
from ciou_plugin.engine.folders import create_new
from ciou_plugin.engine.jobs import (
    Outcome,
    default_folder,
    describe,
    existing_checkpoint,
    finish,
    load_detector,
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
    seed = seed if seed is not None else about.seed or 0
    start = existing_checkpoint(resume) if isinstance(resume, Path) else None
    with ExitStack() as held:

        def prepare() -> Path:
            data = " ".join(map(fingerprint, splits))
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
            monitor = TrainingMonitor(folder, val_set, about.iou_types, bar, amp)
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
            )
            checkpoint = open_host(job.config).train(job, training)
        checkpoint = distributed.gather(checkpoint)[0]  # the first process has now written it
        detections = detect_all(load_detector(job, checkpoint, val_set.classes), val_set)  # as a later test will
        return finish(checkpoint, detections, val_set, about.iou_types, folder)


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
