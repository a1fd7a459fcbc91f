"""`ciou eval`: AP and AR of a results file."""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ciou_plugin.cli import options, output


class Kind(str, Enum):
    bbox = "bbox"
    segm = "segm"


def evaluate(
    ground_truth: Annotated[
        Path, Argument(metavar="GROUND_TRUTH", help="A COCO annotation file, or a folder with a validation split.")
    ],
    results: Annotated[Path, Argument(metavar="RESULTS", help="Detections, as a COCO results file.")],
    iou_type: Annotated[Kind, Option("--iou-type", help="Score boxes or masks.")] = Kind.bbox,
    as_json: options.Json = False,
) -> None:
    """AP and AR of a results file. It needs no host and no images."""
    from ciou_plugin.evaluation.metrics import evaluate_files

    with output.working():
        scores = evaluate_files(ground_truth, results, iou_type.value)
    output.print_scores({iou_type.value: scores}, as_json)
