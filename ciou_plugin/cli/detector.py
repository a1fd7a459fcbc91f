"""`ciou train` and `ciou test`."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from ciou_plugin.cli import configs, evaluate, options, output
from ciou_plugin.errors import UserError

if TYPE_CHECKING:
    from ciou_plugin.engine.jobs import Outcome


class Launcher(str, enum.Enum):
    none = "none"
    pytorch = "pytorch"
    slurm = "slurm"
    mpi = "mpi"


_PROCESSES = "Several GPUs"
Gpus = Annotated[
    int,
    Option(
        "--gpus", "--num-gpus", min=1, help="Start this many processes here, one a GPU.", rich_help_panel=_PROCESSES
    ),
]
LauncherOption = Annotated[
    Launcher | None,
    Option("--launcher", help="Insist on this launcher.", show_default="detected", rich_help_panel=_PROCESSES),
]
LocalRank = Annotated[int, Option("--local-rank", "--local_rank", hidden=True)]  # torch's launcher sets LOCAL_RANK too


def _launch(context: Context, gpus: int, expected: Launcher | None) -> None:
    from ciou_plugin.engine import processes

    found = processes.find_launcher()
    if expected is not None and expected.value != (found or "none"):
        started = f"by {found}" if found else "alone"
        raise UserError(f"--launcher is {expected.value}, but this process was started {started}: drop the flag.")
    started_together = processes.launched_count()
    if gpus > 1 and started_together not in (1, gpus):
        raise UserError(f"--gpus is {gpus}, but {found} has already started {started_together} processes: drop --gpus.")
    if gpus > 1 and started_together == 1:
        processes.launch(gpus, context.obj)


def _report(outcome: Outcome, as_json: bool) -> None:
    output.print_scores(outcome.scores, as_json, checkpoint=str(outcome.checkpoint), work_dir=str(outcome.work_dir))
    if not as_json:
        output.print_line(f"\nCheckpoint: {outcome.checkpoint}\nmetrics.json and results.json: {outcome.work_dir}")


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
    max_dets: evaluate.MaxDets = None,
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
        Option("--adapt", help="Put in our loss and NMS first, as `ciou adapt` does.", rich_help_panel=configs.PANEL),
    ] = False,
    loss: configs.LossOption = None,
    loss_weight: configs.LossWeight = None,
    nms_only: configs.NmsOnly = False,
    gpus: Gpus = 1,
    launcher: LauncherOption = None,
    local_rank: LocalRank = 0,
) -> None:
    """Train a detector, then report its AP and AR."""
    from ciou_plugin.engine import jobs, processes
    from ciou_plugin.engine.train import train_job
    from ciou_plugin.hosts import discovery, distributed

    settings = [*(cfg_options or ()), *(["auto_scale_lr.enable=True"] if auto_scale_lr else [])]
    job = options.make_job(config, settings, configs.make_swap(loss, loss_weight, nms_only, adapt), max_dets=max_dets)
    if auto_scale_lr and discovery.host_name(job.config) != "mmdet":
        raise UserError("--auto-scale-lr is MMDetection's: drop it, and set the learning rate with --cfg-options.")
    spec = options.data_spec(data, train_annotations, train_images, val_annotations, val_images)
    _launch(context, gpus, launcher)
    with processes.joined():
        with output.working():
            jobs.announce_changes(job)
            outcome = train_job(
                job, jobs.load_splits(job, spec), work_dir, seed=seed, resume=resume_from or resume, amp=amp
            )
        if distributed.rank() == 0:
            _report(outcome, as_json)


def test(
    context: Context,
    config: options.Config,
    checkpoint: options.Checkpoint,
    work_dir: options.WorkDir = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Also save the predictions here: COCO .json, or MMDetection's .pkl.")
    ] = None,
    show_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Draw each image's detections into this folder.")
    ] = None,
    tta: Annotated[bool, Option("--tta", help="Use test-time augmentation.")] = False,
    max_dets: evaluate.MaxDets = None,
    score_thr: evaluate.ScoreThreshold = None,
    cfg_options: options.CfgOptions = None,
    as_json: options.Json = False,
    data: options.Data = None,
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    adapt: Annotated[
        bool, Option("--adapt", "--nms-only", help="Put in our NMS first.", rich_help_panel=configs.PANEL)
    ] = False,
    stock_nms: Annotated[
        bool, Option("--stock-nms", help="Use the host's NMS in place of ours.", rich_help_panel=configs.PANEL)
    ] = False,
    gpus: Gpus = 1,
    launcher: LauncherOption = None,
    local_rank: LocalRank = 0,
) -> None:
    """Report the AP and AR of a checkpoint."""
    from ciou_plugin.engine import jobs, outputs, processes
    from ciou_plugin.engine.test import default_test_folder, score_checkpoint
    from ciou_plugin.evaluation.metrics import check_settings
    from ciou_plugin.hosts import distributed
    from ciou_plugin.hosts.protocol import Swap

    if adapt and stock_nms:
        raise UserError("--adapt asks for our NMS and --stock-nms for the host's: drop one.")
    swap = Swap(nms="ours" if adapt else "stock" if stock_nms else None)
    job = options.make_job(config, cfg_options, swap, tta, max_dets=max_dets)
    check_settings(max_dets, score_thr)
    jobs.existing_checkpoint(checkpoint)
    outputs.check_destinations(out, show_dir)
    spec = options.data_spec(data, val_annotations=val_annotations, val_images=val_images)
    _launch(context, gpus, launcher)
    with processes.joined():
        with output.working():
            jobs.announce_changes(job)
            val = jobs.load_val(job, spec)
            outcome = score_checkpoint(job, checkpoint, val, work_dir or default_test_folder(job), score_thr)
        if distributed.rank() == 0:
            if out is not None:
                outputs.write_predictions(outcome, val, out)
            if show_dir is not None:
                outputs.write_pictures(outcome, val, show_dir)
            _report(outcome, as_json)
