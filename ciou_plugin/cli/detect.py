"""`ciou detect`."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import ciou_plugin as ciou
from ciou_plugin.cli import options, printing
from ciou_plugin.errors import UserError


def detect(
    context: Context,
    model: options.Model,
    inputs: Annotated[
        list[str],
        Argument(metavar="[CHECKPOINT] IMAGE...", help="The weights of a config, then images, videos or folders."),
    ],
    out: Annotated[Path | None, Option(metavar="FILE", help="Save the detections: COCO .json, or .csv.")] = None,
    counts: Annotated[Path | None, Option(metavar="FILE", help="Save each image's counts by class, as .csv.")] = None,
    yolo: Annotated[Path | None, Option(metavar="DIR", help="Save the boxes as YOLO labels.")] = None,
    show_dir: Annotated[
        Path | None,
        Option("--show-dir", "--work-dir", metavar="DIR", help="Where to draw.", show_default="in work_dirs"),
    ] = None,
    score_thr: Annotated[
        float | None,
        Option(help="Keep detections of at least this score.", show_default="the config's cuts or 0.3; all in --out"),
    ] = None,
    max_dets: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The cap for an image.", show_default="the config's, raised as needed"),
    ] = None,
    tile: options.Tile = None,
    captions: Annotated[bool, Option(help="Write each box's class and score.")] = True,
    cfg_options: options.CfgOptions = None,
    imports: options.Imports = None,
    pixel_range: options.PixelRange = None,
    as_json: options.Json = False,
    adapt: options.OurNms = False,
    stock_nms: options.StockNms = False,
    device: options.Device = None,
) -> None:
    """Save what a model finds in images and videos. With no file to write, draw the stock NMS beside ours."""
    from ciou_plugin.engine.detector import is_exported
    from ciou_plugin.engine.writers import TITLES

    checkpoint, *paths = [None, *inputs] if is_exported(model) else inputs
    if not paths:
        raise UserError(f"No image follows the checkpoint {checkpoint}: give CONFIG CHECKPOINT IMAGE...")
    with tempfile.TemporaryFile("w+") as entries:  # on disk, so that memory stays flat

        def report(entry: dict[str, Any]) -> None:
            entries.write(", " * bool(entries.tell()) + json.dumps(entry))

        with printing.working():
            more = {"paths": paths, "checkpoint": checkpoint, "report": report if as_json else None}
            done = ciou.detect(**options.keywords(context, "inputs") | more)
        if as_json:
            about = {name: str(path) for name, path in done.written.items()} | {"skipped": done.skipped}
            print(json.dumps(about)[:-1], end=', "images": [')
            entries.seek(0)
            shutil.copyfileobj(entries, sys.stdout)
            print("]}")
    if not as_json:
        columns = zip(done.classes, done.cuts, *done.totals.values(), strict=True)
        rows = [[name, f"{cut:g}", *map("{:,}".format, found)] for name, cut, *found in columns if any(found)]
        header = ["Class", "Score from", *map(TITLES.__getitem__, done.totals)]
        printing.print_table(f"Found in {done.frames:,} images", header, rows)
        printing.print_line("".join(f"\n{name.capitalize()}: {path}" for name, path in done.written.items()))
    if done.skipped:
        raise UserError(f"All else is written, but for {len(done.skipped):,} of the files. {done.skipped[0]}")
