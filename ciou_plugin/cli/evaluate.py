"""`ciou eval`: AP and AR of a results file."""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import ciou_plugin as ciou
from ciou_plugin.cli import options, printing


class IouTypeName(str, Enum):
    bbox = "bbox"
    segm = "segm"


def evaluate(
    context: Context,
    data: Annotated[
        Path,
        Argument(metavar="GROUND_TRUTH", help="A COCO annotation file, a data.yaml, or a COCO, YOLO or VOC folder."),
    ],
    model: Annotated[Path, Argument(metavar="RESULTS", help="Detections, as a COCO results file.")],
    iou_type: Annotated[IouTypeName, Option("--iou-type", help="Score boxes or masks.")] = IouTypeName.bbox,
    split: options.Split = "val",
    box_format: options.BoxFormat = None,
    image_ids: options.ImageIds = None,
    category_ids: options.CategoryIds = None,
    max_dets: options.MaxDets = None,
    score_thr: options.ScoreThreshold = None,
    plots: options.Plots = False,
    work_dir: options.WorkDir = None,
    as_json: options.Json = False,
) -> None:
    """AP, AR and the operating point of a results file. It needs no host and no images."""
    with printing.working():
        metrics = ciou.evaluate(**options.keywords(context) | {"iou_type": iou_type.value})
    printing.print_metrics(metrics, as_json)
