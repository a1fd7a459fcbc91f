"""Training, the same way for either host."""

from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ciou_plugin.data.categories import listed, match_names
from ciou_plugin.data.clean_file import write_clean
from ciou_plugin.data.dataset import Dataset, with_classes
from ciou_plugin.data.depth import note_range
from ciou_plugin.data.records import PixelRange
from ciou_plugin.engine import processes
from ciou_plugin.engine.data import as_path, data_spec, load_splits
from ciou_plugin.engine.detector import Detector, announce
from ciou_plugin.engine.folders import WORK_DIRS, check_folder
from ciou_plugin.engine.scoring import Run, detect_all, score_detector
from ciou_plugin.engine.weights import find_weights
from ciou_plugin.engine.workdir import Claim
from ciou_plugin.errors import Diverged, UserError
from ciou_plugin.hosts import checkpoints, distributed
from ciou_plugin.hosts.config import Config, Imports, Options, PathLike
from ciou_plugin.hosts.discovery import load_config, without_host_warnings
from ciou_plugin.hosts.training import CLEAN_TRAIN, CLEAN_VAL, Training
from ciou_plugin.progress import note, progress_bar

CLEARLY_BETTER = 0.01  # in AP


def train(
    config: Config | PathLike,
    data: PathLike | None = None,
    *,
    weights: PathLike | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    pixel_range: PixelRange | None = None,
    work_dir: PathLike | None = None,
    resume: bool | PathLike = False,
    seed: int | None = None,
    amp: bool = False,
    save_best: bool = False,
    tensorboard: bool = False,
    max_dets: int | None = None,
    auto_scale_lr: bool = False,
    cfg_options: Options | None = None,
    imports: Imports = None,
    adapt: bool = False,
    loss: str | None = None,
    loss_weight: float | None = None,
    nms_only: bool = False,
    device: str | None = None,
    gpus: int = 1,
    launcher: str | None = None,
    **data_files: PathLike | None,
) -> Run:
    """Train or fine-tune a detector, and score it. Returns its `checkpoint`, `metrics` and `work_dir`.

    Args:
        config: A config, or anything that `load_config` takes.
        data: A COCO, YOLO or Pascal VOC folder, or a data.yaml. By default the config's own data.
        weights: The checkpoint to start from: a file, a web address, or "zoo".
        epochs, batch_size: Rescale the schedule and the learning rate. The batch is that of all GPUs together.
        pixel_range: The values for black and white in images of over 8 bits. By default it is found from them.
        work_dir: Where to save. By default a new folder in work_dirs.
        resume: True goes on from the folder's last whole checkpoint, and a path from that checkpoint.
        seed: Fixes the initial weights, the data order and the augmentation. By default the config's, or 0.
        amp, save_best, tensorboard: Mixed precision; also keep the checkpoint of the best box AP; log for TensorBoard.
        auto_scale_lr: Scale MMDetection's learning rate to the total batch size.
        adapt, loss, loss_weight, nms_only: Change the config first, as its `adapted` and `with_loss` do.
        data_files: `train_annotations`, `train_images`, `val_annotations` and `val_images`.
        cfg_options, imports, device, max_dets, gpus, launcher: As in `load` and `evaluate`.

    >>> run = train("yolox_nano_ciou", "my_data", weights="coco.pth", epochs=4)
    """
    spec, folder = data_spec(data, None, pixel_range, max_dets, **data_files), as_path(work_dir)
    if tensorboard and not find_spec("tensorboard"):
        raise UserError("`tensorboard` needs TensorBoard, which is not installed: run `pip install tensorboard`.")
    options: dict[str, Any] = dict(amp=amp, save_best=save_best, tensorboard=tensorboard)

    def work() -> Run:
        own = load_config(config, cfg_options, imports)
        if auto_scale_lr and own.host != "mmdet":
            raise UserError("`auto_scale_lr` is MMDetection's: drop it, as `batch_size` scales Detectron2's rate.")
        own = own.with_options({"auto_scale_lr.enable": True} if auto_scale_lr else {})
        own = own.adapted(loss, loss_weight, nms_only) if adapt or nms_only else own.with_loss(loss, loss_weight)
        own = fine_tuned(own, weights, epochs, batch_size)
        check_folder(folder or own.summary.work_dir or WORK_DIRS / own.path.stem)
        announce(own, device or own.summary.device)
        if weights and not isinstance(resume, bool):
            note(f"The run goes on from {resume}, so `weights` is not loaded.")
        splits = distributed.first_then_others(lambda: load_splits(own, spec))
        return train_on(own, splits, folder, seed=seed, resume=resume, device=device, **options)

    return processes.in_each(work, gpus, launcher, device)


def fine_tuned(config: Config, weights: PathLike | None, epochs: int | None, batch_size: int | None) -> Config:
    return config.fine_tuned(find_weights(config, weights).absolute() if weights else None, epochs, batch_size)


def train_on(
    config: Config,
    splits: tuple[Dataset, Dataset],
    work_dir: Path | None,
    *,
    seed: int | None = None,
    resume: bool | PathLike = False,
    amp: bool = False,
    device: str | None = None,
    copies: Path | None = None,
    **options: Any,
) -> Run:
    """Train on data that have been read, and score the final checkpoint.

    Converted images go to `copies`. `options` are further fields of `Training`.
    """
    import torch

    own, (train_set, val_set) = config.summary, splits
    seed, device = seed if seed is not None else own.seed or 0, str(device or own.device)
    start = None if isinstance(resume, bool) else find_weights(config, resume)
    detector = Detector(config, Path(), device).for_data(val_set)

    def prepare() -> tuple[Path, tuple[str, ...]]:
        """The work folder, which the first process holds until the end, and the order of the model's classes."""
        order = start and _class_order(config, train_set.classes, start)  # refused before any folder is made
        claim = Claim(config, splits, seed, amp)
        folder = work_dir or own.work_dir or claim.default_folder(resume is True)
        is_own_checkpoint = start is not None and start.resolve().parent == folder.resolve()
        held.enter_context(claim.hold(folder, resume is True or is_own_checkpoint))
        last = _resume_from(folder, start) if resume else None
        order = order or _class_order(config, train_set.classes, last)
        converted = None if own.raw_pixels else copies or folder / "clean_data/images"
        write_clean(with_classes(train_set, order), folder / CLEAN_TRAIN, converted)
        write_clean(with_classes(val_set, order), folder / CLEAN_VAL, converted)
        return folder, order

    with ExitStack() as held:
        folder, classes = distributed.on_first(prepare)
        note(f"Training on {len(train_set.images)} images of {len(classes)} classes, seed {seed}, in {folder}")
        note_range([] if own.raw_pixels else [*train_set.images, *val_set.images])
        pixel_range = None if own.raw_pixels else train_set.pixel_range
        options |= {"resume": bool(resume), "amp": amp, "pixel_range": pixel_range}
        on_gpu = torch.cuda.device(device if device.startswith("cuda:") else -1)  # a negative one changes nothing
        with progress_bar("Training") as show, on_gpu, without_host_warnings():
            training = Training(folder.resolve(), *splits, classes, seed, device, detect_all, show, **options)
            try:
                (detector.config or config).train(training)
            except Diverged as error:
                _, best = distributed.on_first(lambda: _finish(training, folder))
                raise Diverged(f"{error} The best checkpoint until then is {best}." if best else str(error)) from None
        checkpoint, best = distributed.on_first(lambda: _finish(training, folder))
        if checkpoint is None:
            raise UserError("Training took no step, so there is no checkpoint: give train_cfg at least one epoch.")
        if training.skipped:
            note(f"Mixed precision overflowed in {training.skipped} of the iterations, whose updates were skipped.")
        detector = replace(detector, checkpoint=checkpoint)
        run = score_detector(detector, val_set, detections=training.final_detections)
        return replace(run, best=_scored_best(best, detector, run, training)).saved(folder)


def _class_order(config: Config, classes: tuple[str, ...], resumed: Path | None) -> tuple[str, ...]:
    """`classes`, each at the output that the weights to start from have learnt for it. New ones fill the rest."""
    own = config.summary
    if resumed:
        stored = config.checkpoint_classes(resumed) or classes
    else:
        files = [each for each in own.initial_weights if isinstance(each, Path) and each.is_file()]
        unnamed = own.classes if own.initial_weights and own.classes else classes
        stored = next(filter(None, map(config.checkpoint_classes, files)), unnamed)
    rows, as_many = match_names(stored, classes), len(stored) == len(classes)
    if resumed and (not as_many or None in rows):
        raise UserError(
            f"{resumed} is from a run on other classes ({listed(stored)}) than these ({listed(classes)}): "
            "start a new run from it with `weights`, in place of `resume`."
        )
    new = (name for row, name in enumerate(classes) if row not in rows)
    order = tuple(next(new) if row is None else classes[row] for row in rows) if as_many else classes
    if order != classes and not resumed:
        note(f"The model's labels keep the order that its initial weights have: {listed(order)}.")
    return order


def _finish(training: Training, folder: Path) -> tuple[Path | None, Path | None]:
    """Write and draw the run's history. Returns its last checkpoint and its best."""
    from ciou_plugin.reporting import plots

    training.save_history()
    plots.training(folder / "training.png", **training.history)
    return checkpoints.find_last(training.work_dir), checkpoints.find_best(folder)


def _scored_best(best: Path | None, detector: Detector, last: Run, training: Training) -> Run | None:
    """The best checkpoint, if one was kept. It takes a pass of its own, unless it is a copy of the last."""
    earlier = training.earlier_best()
    if best is None:
        if earlier and (earlier["bbox"]["AP"] or 0) > (last.scores["bbox"].summary["AP"] or 0) + CLEARLY_BETTER:
            at, percent = earlier["iteration"], 100 * earlier["bbox"]["AP"]
            note(f"Box AP was higher at iteration {at} ({percent:.1f}): `save_best` keeps such a checkpoint.")
        return None
    if best.name.endswith(f"_{last.checkpoint.name}") or (best.stem == checkpoints.BEST and not earlier):
        return replace(last, checkpoint=best)
    return score_detector(replace(detector, checkpoint=best), last.dataset)


def _resume_from(folder: Path, start: Path | None) -> Path | None:
    """The named checkpoint, which becomes the folder's last, or else that last one."""
    last = checkpoints.find_last(folder)
    if last and not last.is_file():
        raise UserError(f"{last} is gone: name another in `resume`, and add a new `work_dir`.")
    if start and last and not start.samefile(last):
        raise UserError(f"Going on from {start} would write over later checkpoints in {folder}: add a new `work_dir`.")
    if start:
        checkpoints.mark_last(folder, start)
        last = start
    note(f"Resuming from {last}" if last else f"{folder} has no checkpoint yet: starting afresh.")
    return last
