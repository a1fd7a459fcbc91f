"""`ciou tune-nms`."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Option

from ciou_plugin.cli import options, output


class Metric(str, Enum):
    ap = "ap"
    f1 = "f1"
    count = "count"  # type: ignore[assignment]


def tune_nms(
    config: options.Config,
    checkpoint: options.Checkpoint,
    tuned_config: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The config to write.", show_default="in the work folder"),
    ] = None,
    metric: Annotated[
        Metric, Option(help="The aim: box AP; or F1 or the count error, for which a score threshold is chosen too.")
    ] = Metric.ap,
    work_dir: options.WorkDir = None,
    cfg_options: options.CfgOptions = None,
    as_json: options.Json = False,
    data: options.Data = None,
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    max_dets: options.MaxDets = None,
    group_by: options.GroupBy = None,
    device: options.Device = None,
) -> None:
    """Find the NMS settings that serve you best, from one pass of the network, and write them as a config."""
    from ciou_plugin.experiments.tune import run, summary

    job = options.make_job(config, cfg_options, max_dets=max_dets)
    spec = options.data_spec(data, val_annotations=val_annotations, val_images=val_images)
    with output.working():
        tuning = run.tune(job, checkpoint, replace(spec, group_pattern=group_by), work_dir, tuned_config, metric.value)
    if as_json:
        output.print_json(summary.as_json(tuning))
        return
    output.print_report_table(summary.scores_table(tuning.found))
    output.print_line(f"\n{summary.settings_in_words(tuning.found)}")
    output.print_report_table(summary.gains_table(tuning.found))
    output.print_line(f"\n{summary.verdict(tuning)}\n\nConfig: {tuning.config}\nPlot: {tuning.plot}")
