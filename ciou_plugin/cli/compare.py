"""`ciou compare`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import ciou_plugin as ciou
from ciou_plugin.cli import options, printing
from ciou_plugin.ops.loss_table import LOSSES

if TYPE_CHECKING:
    from ciou_plugin.evaluation.findings import Findings, Overview

_TRAINING, _FINISHED = "What to train", "Finished runs, in place of CONFIG"


def print_findings(findings: Findings | Overview, as_json: bool) -> None:
    from ciou_plugin.reporting.comparison import page, record, summary, wording

    report = findings.folder / page.PAGE
    if as_json:
        found = record.overview(findings.comparisons) if isinstance(findings, tuple) else record.as_json(findings)
        printing.print_json({**found, "report": str(report)})
        return
    if isinstance(findings, tuple):
        printing.print_report_table(summary.overview_table(findings.comparisons))
    else:
        for iou_type in findings.comparison.iou_types:
            for table in summary.scores_tables(findings, iou_type, findings.headline_metrics, "AP and AR"):
                printing.print_report_table(table)
                printing.print_line(table.note)
            printing.print_report_table(summary.differences_table(findings, iou_type))
        sentences = [*wording.verdicts(findings), *wording.warnings(findings), wording.method(findings)]
        printing.print_line("\n".join(["", *sentences]))
    printing.print_line(f"\nReport: {report}")


def compare(
    context: Context,
    configs: Annotated[
        list[str] | None,
        Argument(
            metavar="CONFIG...",
            help="One config, to train with GIoU and CIoU; several, to set against the first; "
            "a comparison's folder, to rebuild its report; or several folders, for one table.",
        ),
    ] = None,
    seeds: options.Seeds = None,
    precision: Annotated[
        float | None, Option(metavar="AP", help="Add seeds until each interval is within ± this many points.")
    ] = None,
    max_seeds: Annotated[int | None, Option(help="The most seeds for --precision.", show_default="50")] = None,
    first_seed: Annotated[int | None, Option(help="Start here, to confirm on new seeds.", show_default="0")] = None,
    also: Annotated[
        list[str] | None,
        Option(
            metavar="LOSS",
            help=f"Add {', '.join(name for name in LOSSES if name not in ('giou', 'ciou'))}, a loss of yours, or "
            "original for the config's. Settings go in brackets. Repeat it, or use commas.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    loss_weight: Annotated[
        list[str] | None,
        Option(
            metavar="WEIGHT",
            help="Train every loss at this weight. Repeat it, or use commas, for a sweep.",
            show_default="the config's",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    weights: options.Weights = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    amp: options.Amp = False,
    cfg_options: options.CfgOptions = None,
    imports: options.Imports = None,
    jobs: options.Jobs = None,
    threads: Annotated[
        int | None, Option(help="CPU threads for each run, which change its result.", show_default="1")
    ] = None,
    baseline: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]RUN",
            help="A work folder or COCO results file. Repeat it, or quote a pattern, for several seeds.",
            rich_help_panel=_FINISHED,
        ),
    ] = None,
    candidate: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]RUN", help="Runs to set against them. Each NAME is a row.", rich_help_panel=_FINISHED),
    ] = None,
    whole_split: Annotated[
        bool,
        Option(
            "--whole-split",
            help="Give a verdict although a file has no detection on many images: it was made on all of them.",
            rich_help_panel=_FINISHED,
        ),
    ] = False,
    box_format: options.BoxFormat = None,
    image_ids: options.ImageIds = None,
    category_ids: options.CategoryIds = None,
    group_by: options.GroupBy = None,
    max_dets: options.MaxDets = None,
    score_thr: options.ScoreThreshold = None,
    work_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Where to save. Finished runs there are reused.",
            show_default="work_dirs/compare_CONFIG",
        ),
    ] = None,
    as_json: options.Json = False,
    data: options.Data = None,
    split: options.Split = None,
    train_annotations: options.TrainAnnotations = None,
    train_images: options.TrainImages = None,
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    pixel_range: options.PixelRange = None,
) -> None:
    """Train losses or configs on paired seeds, and say whether they differ."""
    with printing.working():
        findings = ciou.compare(**options.keywords(context))
    print_findings(findings, as_json)
