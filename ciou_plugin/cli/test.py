"""`ciou test`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import ciou_plugin as ciou
from ciou_plugin.cli import options, printing


def test(
    context: Context,
    model: options.Model,
    checkpoint: Annotated[str | None, Argument(metavar="[CHECKPOINT]", help=options.CHECKPOINT_HELP)] = None,
    work_dir: options.WorkDir = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Also save the predictions here: COCO .json, or MMDetection's .pkl.")
    ] = None,
    show_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Draw each image's detections into this folder.")
    ] = None,
    tta: Annotated[bool, Option("--tta", help="Use test-time augmentation.")] = False,
    plots: options.Plots = False,
    tile: options.Tile = None,
    max_dets: options.MaxDets = None,
    score_thr: options.ScoreThreshold = None,
    cfg_options: options.CfgOptions = None,
    imports: options.Imports = None,
    as_json: options.Json = False,
    data: options.Data = None,
    split: options.Split = "val",
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    pixel_range: options.PixelRange = None,
    adapt: options.OurNms = False,
    stock_nms: options.StockNms = False,
    device: options.Device = None,
    gpus: options.Gpus = 1,
    launcher: options.LauncherOption = None,
    local_rank: options.LocalRank = 0,
) -> None:
    """Report the AP and AR of a checkpoint or an exported model, or save its results for a split with no labels."""
    with printing.working():
        metrics = ciou.evaluate(**options.keywords(context) | {"work_dir": work_dir or True})
    printing.print_metrics(metrics, as_json)
