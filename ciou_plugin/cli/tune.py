"""`ciou tune-nms`."""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Context, Option

import ciou_plugin as ciou
from ciou_plugin.cli import options, printing


class Metric(str, Enum):
    ap = "ap"
    f1 = "f1"
    count = "count"  # type: ignore[assignment]


def tune_nms(
    context: Context,
    detector: options.Config,
    checkpoint: options.Checkpoint,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The config to write.", show_default="in the work folder"),
    ] = None,
    metric: Annotated[
        Metric, Option(help="The aim: box AP; or F1 or the count error, for which each class gets a cut too.")
    ] = Metric.ap,
    work_dir: options.WorkDir = None,
    cfg_options: options.CfgOptions = None,
    imports: options.Imports = None,
    as_json: options.Json = False,
    data: options.Data = None,
    split: options.Split = "val",
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    max_dets: options.MaxDets = None,
    group_by: options.GroupBy = None,
    pixel_range: options.PixelRange = None,
    device: options.Device = None,
) -> None:
    """Find the NMS settings that serve you best, from one pass of the network, and write them as a config."""
    from ciou_plugin.experiments.tune import summary

    with printing.working():
        tuning = ciou.tune_nms(**options.keywords(context) | {"metric": metric.value})
    if as_json:
        printing.print_json(summary.as_json(tuning))
        return
    printing.print_report_table(table := summary.table(tuning))
    if metric != Metric.ap:
        printing.print_classes("With the config's cuts", tuning.scores.classes_at_cut)
    nms = " ".join(f"{name}={value}" for name, value in tuning.nms.in_effect().items())
    about = f"Its NMS: {nms}\nConfig: {tuning.config}\nPlot: {tuning.plot}"
    printing.print_line("\n" + "\n\n".join(filter(None, [table.note, tuning.advice, about])))
