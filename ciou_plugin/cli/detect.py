"""`ciou detect`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ciou_plugin.cli import options, output

if TYPE_CHECKING:
    from ciou_plugin.data.records import Detections


def _listed(found: Detections, classes: Sequence[str]) -> list[dict[str, Any]]:
    rows = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    return [{"class": classes[label], "score": score, "box": box} for label, score, box in rows]


def detect(
    config: options.Config,
    checkpoint: options.Checkpoint,
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Image files, or folders of them.")],
    score_thr: Annotated[float, Option(help="Draw detections of at least this score.")] = 0.3,
    captions: Annotated[bool, Option(help="Write each box's class and score.")] = True,
    work_dir: options.WorkDir = None,
    cfg_options: options.CfgOptions = None,
    as_json: options.Json = False,
) -> None:
    """Draw what a checkpoint finds with the stock NMS, beside what it finds with ours."""
    from ciou_plugin.engine import detect

    with output.working():
        job = options.make_job(config, cfg_options)
        classes, drawn = detect.detect(job, checkpoint, images, work_dir, score_thr, captions)
    if as_json:
        listed = [
            {
                "image": str(image),
                "picture": str(picture),
                "stock": _listed(stock, classes),
                "ours": _listed(ours, classes),
            }
            for image, picture, stock, ours in drawn
        ]
        output.print_json({"images": listed})
        return
    rows = [[str(each.picture), str(len(each.stock.scores)), str(len(each.ours.scores))] for each in drawn]
    output.print_table(f"Detections with a score from {score_thr:g}", ["Picture", "Stock NMS", "Cluster-NMS"], rows)
