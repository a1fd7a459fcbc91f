"""`ciou eval`: AP and AR of a results file."""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ciou_plugin.cli import options, output


class IouTypeName(str, Enum):
    bbox = "bbox"
    segm = "segm"


def evaluate(
    ground_truth: Annotated[
        Path,
        Argument(metavar="GROUND_TRUTH", help="A COCO annotation file, a data.yaml, or a COCO, YOLO or VOC folder."),
    ],
    results: Annotated[Path, Argument(metavar="RESULTS", help="Detections, as a COCO results file.")],
    iou_type: Annotated[IouTypeName, Option("--iou-type", help="Score boxes or masks.")] = IouTypeName.bbox,
    max_dets: options.MaxDets = None,
    score_thr: options.ScoreThreshold = None,
    as_json: options.Json = False,
) -> None:
    """AP, AR and the operating point of a results file. It needs no host and no images."""
    from ciou_plugin.evaluation.metrics import evaluate_files

    with output.working():
        scores = evaluate_files(ground_truth, results, iou_type.value, max_dets=max_dets, score_threshold=score_thr)
    output.print_scores({iou_type.value: scores}, as_json)
