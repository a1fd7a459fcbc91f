"""`ciou train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Context, Option

import ciou_plugin as ciou
from ciou_plugin.cli import options, printing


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
    imports: options.Imports = None,
    as_json: options.Json = False,
    data: options.Data = None,
    train_annotations: options.TrainAnnotations = None,
    train_images: options.TrainImages = None,
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    pixel_range: options.PixelRange = None,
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
    with printing.working():
        run = ciou.train(**options.keywords(context, "resume_from") | {"resume": resume_from or resume})
    printing.print_metrics(run.metrics, as_json)
