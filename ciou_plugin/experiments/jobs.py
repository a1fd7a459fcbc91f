"""Training and testing one job, the same way for either host."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ciou_plugin.coco.dataset import Dataset, fingerprint, read_dataset, read_splits, write_clean
from ciou_plugin.coco.layout import DataSpec, find_split
from ciou_plugin.coco.metrics import Scores
from ciou_plugin.coco.records import Detections, IouType, Source
from ciou_plugin.coco.results import Results, collect, write_results
from ciou_plugin.errors import UserError
from ciou_plugin.experiments.hosts import open_host
from ciou_plugin.experiments.monitor import TrainingMonitor
from ciou_plugin.experiments.scoring import detect_all, score, summaries
from ciou_plugin.progress import Bar, note
from ciou_plugin.runs import checkpoints, processes, workdir
from ciou_plugin.runs.keys import check_options_survive
from ciou_plugin.runs.protocol import Description, Detector, Job, Swap, Training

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
    if job.options and job.swap != Swap():
        before = describe(replace(job, swap=Swap()))
        check_options_survive(job.options, before.text.splitlines(), description.text.splitlines())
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


def existing_checkpoint(checkpoint: Path) -> Path:
    if not checkpoint.is_file():
        raise UserError(
            f"The checkpoint {checkpoint} is not a file: give the path of a .pth or .pkl file on this disk."
        )
    return checkpoint


def load_detector(job: Job, checkpoint: Path, classes: Sequence[str] | None) -> Detector:
    return open_host(job.config).load(job, existing_checkpoint(checkpoint), classes)


def train(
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
            record = workdir.Record(about.text, data, seed, amp, processes.count(), about.versions)
            folder = work_dir or about.work_dir or _choose_folder(job, record, resume is True)
            own_checkpoint = start is not None and start.resolve().parent == folder.resolve()
            held.enter_context(workdir.claim(folder, record, resume is True or own_checkpoint))
            _set_start(folder, start, bool(resume))
            write_clean(train_set, folder / "clean_data" / "train.json")
            write_clean(val_set, folder / "clean_data" / "val.json")
            return folder

        folder = processes.on_first(prepare)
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
        checkpoint = processes.gather(checkpoint)[0]  # the first process has now written it
        detections = detect_all(load_detector(job, checkpoint, val_set.classes), val_set)  # as a later test will
        return _finish(checkpoint, detections, val_set, about.iou_types, folder)


def _all_polygons(dataset: Dataset) -> bool:
    """Crowds aside, which are never trained on. Masks are held as JSON, in which polygons are a list."""
    pairs = zip(dataset.objects.masks or (), dataset.objects.crowd, strict=False)
    return all(crowd or memoryview(mask)[:1] == b"[" for mask, crowd in pairs)


def _default_folder(job: Job) -> Path:
    return WORK_DIRS / Path(job.config).stem


def default_test_folder(job: Job) -> Path:
    """Inside the config's own work folder, if it has one, which stays free for training."""
    own = describe(job).work_dir
    return own / "test" if own else _default_folder(job)


def _choose_folder(job: Job, record: workdir.Record, resume: bool) -> Path:
    base = _default_folder(job)
    return workdir.find_resumable(base, record) if resume else workdir.create_new(base)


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


def test(job: Job, checkpoint: Path, val: Dataset, work_dir: Path | None) -> Outcome:
    """Score a checkpoint. Its files go to `work_dir`, if any, or to a new folder there if that holds results."""
    detections = detect_all(load_detector(job, checkpoint, val.classes), val)
    if work_dir is not None:
        given = work_dir
        work_dir = processes.on_first(lambda: workdir.create_new(given / "test") if workdir.in_use(given) else given)
    return _finish(checkpoint, detections, val, describe(job).iou_types, work_dir)


def _finish(
    checkpoint: Path, detections: Sequence[Detections], val: Dataset, iou_types: Sequence[IouType], folder: Path | None
) -> Outcome:
    results = collect(val, detections)
    scores = score(val, results, iou_types)

    def save() -> None:
        if folder is not None:
            write_results(results, folder / workdir.RESULTS)
            per_class = {iou_type: each.per_class for iou_type, each in scores.items()}
            origin = {"checkpoint": str(checkpoint.resolve()), "annotations": str(val.path.resolve())}
            workdir.write_stored(folder / workdir.METRICS, {**summaries(scores), "per_class": per_class, **origin})

    processes.on_first(save)
    return Outcome(checkpoint, detections, results, scores, folder)
