"""`ciou train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from ciou_plugin.cli import options, output
from ciou_plugin.cli.test import print_outcome
from ciou_plugin.errors import UserError


def train(
    context: Context,
    config: options.Config,
    work_dir: options.WorkDir = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the last whole checkpoint, or from the one named after this flag.")
    ] = False,
    resume_from: Annotated[Path | None, Option("--resume-from", hidden=True)] = None,
    seed: Annotated[int | None, Option(min=0, max=2**31 - 1, show_default="the config's, or 0")] = None,
    amp: options.Amp = False,
    save_best: Annotated[bool, Option("--save-best", help="Also keep the checkpoint with the highest box AP.")] = False,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Log losses, learning rate and AP for TensorBoard.")
    ] = False,
    max_dets: options.MaxDets = None,
    auto_scale_lr: Annotated[
        bool, Option("--auto-scale-lr", help="Scale MMDetection's learning rate to the total batch size.")
    ] = False,
    cfg_options: options.CfgOptions = None,
    as_json: options.Json = False,
    data: options.Data = None,
    train_annotations: options.TrainAnnotations = None,
    train_images: options.TrainImages = None,
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    adapt: Annotated[
        bool,
        Option(
            "--adapt", help="Put in our loss and NMS first, as `ciou adapt` does.", rich_help_panel=options.LOSS_AND_NMS
        ),
    ] = False,
    loss: options.LossOption = None,
    loss_weight: options.LossWeight = None,
    nms_only: options.NmsOnly = False,
    weights: options.Weights = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    gpus: options.Gpus = 1,
    launcher: options.LauncherOption = None,
    local_rank: options.LocalRank = 0,
) -> None:
    """Train or fine-tune a detector, then report its AP and AR."""
    from ciou_plugin.engine import processes
    from ciou_plugin.engine.train import run_training
    from ciou_plugin.hosts.discovery import host_name

    settings = [*(cfg_options or ()), *(["auto_scale_lr.enable=True"] if auto_scale_lr else [])]
    swap = options.make_swap(loss, loss_weight, nms_only, adapt)
    job = options.make_job(
        config, settings, swap, max_dets=max_dets, weights=weights, epochs=epochs, batch_size=batch_size
    )
    if auto_scale_lr and host_name(job.config) != "mmdet":
        raise UserError("--auto-scale-lr is MMDetection's: drop it, as --batch-size scales Detectron2's learning rate.")
    spec = options.data_spec(data, train_annotations, train_images, val_annotations, val_images)
    processes.start(gpus, launcher and launcher.value, device, context.obj)
    with output.working():
        outcome = run_training(
            job,
            spec,
            work_dir,
            seed=seed,
            resume=resume_from or resume,
            amp=amp,
            save_best=save_best,
            tensorboard=tensorboard,
        )
    if outcome is not None:
        print_outcome(outcome, as_json)
