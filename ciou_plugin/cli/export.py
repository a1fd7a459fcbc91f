"""`ciou export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import ciou_plugin as ciou
from ciou_plugin.cli import options, printing


def export(
    context: Context,
    detector: options.Config,
    checkpoint: options.Checkpoint,
    output: Annotated[Path, Option("-o", "--output", metavar="MODEL.onnx", help="The file to write.")],
    images: Annotated[
        list[Path] | None,
        Argument(metavar="[IMAGE]...", help="Images or folders, on some of which the file is checked."),
    ] = None,
    size: Annotated[
        str | None,
        Option("--size", metavar="WIDTHxHEIGHT", help="Write a file with fixed shapes, which more runtimes load."),
    ] = None,
    batch: Annotated[int | None, Option("--batch", metavar="N", help="With --size, the images in one call.")] = None,
    max_dets: options.MaxDets = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    cfg_options: options.CfgOptions = None,
    pixel_range: options.PixelRange = None,
    imports: options.Imports = None,
    as_json: options.Json = False,
    data: options.Data = None,
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    adapt: options.OurNms = False,
    stock_nms: options.StockNms = False,
) -> None:
    """Write a checkpoint as one ONNX file, with its NMS, and check it against the host."""
    with printing.working():
        done = ciou.export(**options.keywords(context))
    about, path = done.metadata, done.path
    if as_json:
        checks = [check._asdict() for check in done.checks]
        printing.print_json({"model": str(path), "outputs": done.outputs, **about, "checks": checks})
        return
    nms = ", ".join(f"{name}={value}" for name, value in about["nms"].items())
    cap = "no cap" if about["max_detections"] is None else f"at most {about['max_detections']} detections"
    printing.print_line(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB): {', '.join(done.outputs)}.")
    printing.print_line(f"NMS: {nms}, on the best {about['candidates']} candidates." if size else f"NMS: {nms}.")
    printing.print_line(f"Classes: {len(about['classes'])}. Score threshold: {about['score_threshold']}, and {cap}.")
    for check in done.checks:
        printing.print_line(
            f"Checked at the threshold {check.score_threshold}: {check.alike} of {check.boxes} detections in "
            f"{check.images} images are the host's."
        )
