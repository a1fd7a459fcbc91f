"""Training one job, the same way for either host."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ciou_plugin.data.categories import listed, match_names
from ciou_plugin.data.clean_file import write_clean
from ciou_plugin.data.dataset import Dataset, with_classes
from ciou_plugin.data.fingerprints import fingerprint, fingerprint_matches
from ciou_plugin.data.layout import DataSpec
from ciou_plugin.engine import jobs, processes, workdir
from ciou_plugin.engine.folders import check_folder, create_new
from ciou_plugin.engine.monitor import TrainingMonitor, read_history
from ciou_plugin.engine.test import Outcome, save, score_checkpoint, score_detections
from ciou_plugin.errors import Diverged, UserError
from ciou_plugin.hosts import checkpoints, distributed
from ciou_plugin.hosts.discovery import open_host
from ciou_plugin.hosts.protocol import Job, Training
from ciou_plugin.progress import Bar, note

CLEARLY_BETTER = 0.01  # in AP


def run_training(job: Job, spec: DataSpec, work_dir: Path | None, **settings: Any) -> Outcome | None:
    """Read the data, and `train_job` with these settings. Of several processes, only the first returns the outcome."""
    if settings.get("tensorboard") and not find_spec("tensorboard"):
        raise UserError("--tensorboard needs TensorBoard, which is not installed: run `pip install tensorboard`.")
    with processes.joined():
        check_folder(work_dir or jobs.describe(job).work_dir or jobs.default_folder(job))
        jobs.announce(job)
        splits = distributed.first_then_others(lambda: jobs.load_splits(job, spec))
        jobs.announce_cap(job, splits[1])
        outcome = train_job(job, splits, work_dir, **settings)
        return outcome if distributed.rank() == 0 else None


def train_job(
    job: Job,
    splits: tuple[Dataset, Dataset],
    work_dir: Path | None,
    *,
    seed: int | None = None,
    resume: bool | Path = False,
    amp: bool = False,
    save_best: bool = False,
    tensorboard: bool = False,
) -> Outcome:
    """Train, then score the final checkpoint. `resume` continues the folder's own run, or starts from a checkpoint."""
    host, about, (train_set, val_set) = open_host(job.config), jobs.describe(job), splits
    job = jobs.with_cap(job, val_set)
    seed = seed if seed is not None else about.seed or 0
    start = jobs.find_checkpoint(job, resume) if isinstance(resume, Path) else None
    if start and job.weights:
        note(f"The run goes on from {start}, so --weights is not loaded.")
    with ExitStack() as held:

        def prepare() -> tuple[Path, tuple[str, ...]]:
            resumed_order = start and _resumed_order(job, start, train_set.classes)
            data = " ".join(map(fingerprint, splits))
            record = workdir.Record(about.text, data, seed, amp, distributed.count(), about.versions)
            run = workdir.Run(record, host.training_lines, lambda old: old == data or fingerprint_matches(old, *splits))
            folder = work_dir or about.work_dir or _choose_folder(job, run, resume is True)
            own_checkpoint = start is not None and start.resolve().parent == folder.resolve()
            held.enter_context(workdir.claim(folder, run, resume is True or own_checkpoint))
            _set_start(folder, start, bool(resume))
            if resume and (last := checkpoints.find_last(folder)):
                order = resumed_order or _resumed_order(job, last, train_set.classes)
            else:
                order = _initial_order(job, train_set.classes)
            for name, split in (("train", train_set), ("val", val_set)):
                write_clean(with_classes(split, order), folder / "clean_data" / f"{name}.json")
            return folder, order

        folder, classes = distributed.on_first(prepare)
        note(
            f"Training on {len(train_set.images)} images of {len(train_set.classes)} classes, seed {seed}, in {folder}"
        )
        with Bar("Training") as bar:
            monitor = TrainingMonitor(folder, val_set, about.iou_types, bar, job.max_dets)
            clean = folder.resolve() / "clean_data"
            training = Training(
                work_dir=clean.parent,
                train=clean / "train.json",
                val=clean / "val.json",
                classes=classes,
                seed=seed,
                monitor=monitor,
                resume=bool(resume),
                amp=amp,
                save_best=save_best,
                tensorboard=tensorboard,
                polygons=_all_polygons(train_set),
                images=[*train_set.images, *val_set.images],
            )
            try:
                checkpoint = distributed.gather(host.train(job, training))[0]  # the first process has now written it
            except Diverged as error:
                best = checkpoints.find_best(folder)
                raise Diverged(f"{error} The best checkpoint until then is {best}." if best else str(error)) from None
        if monitor.skipped:
            note(f"Mixed precision overflowed in {monitor.skipped} of the iterations, whose updates were skipped.")
        if monitor.final_detections is None:
            outcome = score_checkpoint(job, checkpoint, val_set, None)  # from its file, as a later test will
        else:
            outcome = score_detections(job, checkpoint, monitor.final_detections, val_set)
        return save(replace(outcome, best=_best(job, folder, outcome, val_set, monitor)), val_set, folder)


def _initial_order(job: Job, classes: tuple[str, ...]) -> tuple[str, ...]:
    """The model's labels follow its initial weights, whose class layers would otherwise start out scrambled."""
    about = jobs.describe(job)
    files = [each for each in about.initial_weights if isinstance(each, Path) and each.is_file()]
    stored = next(filter(None, map(open_host(job.config).checkpoint_classes, files)), about.classes)
    order = checkpoints.in_order_of(stored or (), classes) if about.initial_weights else classes
    if order != classes:
        note(f"The model's labels keep the order that its initial weights have: {listed(order)}.")
    return order


def _resumed_order(job: Job, checkpoint: Path, classes: tuple[str, ...]) -> tuple[str, ...]:
    stored = open_host(job.config).checkpoint_classes(checkpoint) or classes
    if len(stored) != len(classes) or None in match_names(stored, classes):
        raise UserError(
            f"{checkpoint} is from a run on other classes ({listed(stored)}) than these ({listed(classes)}): "
            "start a new run from it with --weights, in place of --resume."
        )
    return checkpoints.in_order_of(stored, classes)


def _best(job: Job, folder: Path, last: Outcome, val: Dataset, monitor: TrainingMonitor) -> Outcome | None:
    """It takes a pass of its own, unless it is a copy of the last checkpoint."""
    best, history = distributed.on_first(lambda: (checkpoints.find_best(folder), read_history(folder)))
    if best is None:
        _mention_better_validation(history, last)
        return None
    by_box_ap = best.stem == checkpoints.BEST and history and monitor.is_best(history[-1]["iteration"])
    if best.name.endswith(f"_{last.checkpoint.name}") or by_box_ap:
        return replace(last, checkpoint=best)
    return score_checkpoint(job, best, val, None)


def _mention_better_validation(history: list[dict[str, Any]], last: Outcome) -> None:
    earlier = {entry["iteration"]: entry["bbox"]["AP"] or 0 for entry in history[:-1]}
    if earlier and max(earlier.values()) > (last.scores["bbox"].summary["AP"] or 0) + CLEARLY_BETTER:
        best = max(earlier, key=earlier.__getitem__)
        note(f"Box AP was higher at iteration {best} ({100 * earlier[best]:.1f}): --save-best keeps such a checkpoint.")


def _all_polygons(dataset: Dataset) -> bool:
    """Crowds aside, which are never trained on. Masks are held as JSON, in which polygons are a list."""
    pairs = zip(dataset.objects.masks or (), dataset.objects.crowd, strict=False)
    return all(crowd or memoryview(mask)[:1] == b"[" for mask, crowd in pairs)


def _choose_folder(job: Job, run: workdir.Run, resume: bool) -> Path:
    base = jobs.default_folder(job)
    return workdir.find_resumable(base, run) if resume else create_new(base)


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
