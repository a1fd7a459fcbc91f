"""`ciou detect`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ciou_plugin.cli import options, printing
from ciou_plugin.errors import UserError

if TYPE_CHECKING:
    from ciou_plugin.data.records import Detections
    from ciou_plugin.engine.detect import Detected, Request


def detect(
    config: options.Model,
    inputs: Annotated[
        list[str],
        Argument(metavar="[CHECKPOINT] IMAGE...", help="The weights of a config, then image files or folders of them."),
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Save the detections as COCO results, and draw only if asked.")
    ] = None,
    pictures: Annotated[
        Path | None,
        Option(
            "--show-dir", "--work-dir", metavar="DIR", help="Where to draw.", show_default="a new folder in work_dirs"
        ),
    ] = None,
    score_thr: Annotated[
        float | None,
        Option(help="Keep detections of at least this score.", show_default="0.3 in pictures, the model's in a file"),
    ] = None,
    max_dets: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="The cap on an image's detections.", show_default="the config's, raised as needed"
        ),
    ] = None,
    captions: Annotated[bool, Option(help="Write each box's class and score.")] = True,
    cfg_options: options.CfgOptions = None,
    imports: options.Imports = None,
    as_json: options.Json = False,
    adapt: options.OurNms = False,
    stock_nms: options.StockNms = False,
    device: options.Device = None,
) -> None:
    """Save what a model finds in images, or draw it with the stock NMS beside ours."""
    from ciou_plugin.engine import detect
    from ciou_plugin.engine.detector import is_exported

    exported = is_exported(config)
    request = detect.Request(
        [Path(name) for name in inputs[0 if exported else 1 :]], out, pictures, score_thr, captions, max_dets
    )
    if not request.paths:
        raise UserError(f"No image follows the checkpoint {inputs[0]}: give CONFIG CHECKPOINT IMAGE...")
    with printing.working():
        loading = {"cfg_options": cfg_options, "adapt": adapt, "stock_nms": stock_nms, "device": device}
        detected = detect.detect(
            config, request, checkpoint=None if exported else inputs[0], imports=imports, **loading
        )
    (_print_json if as_json else _print_text)(detected, request)


def _listed(found: Detections, classes: Sequence[str]) -> list[dict[str, Any]]:
    rows = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    return [{"class": classes[label], "score": score, "box": box} for label, score, box in rows]


def _print_json(detected: Detected, request: Request) -> None:
    from ciou_plugin.engine.detect import ALONE
    from ciou_plugin.reporting.tables import OURS, STOCK

    keys = {STOCK: "stock", OURS: "ours", ALONE: "detections"}
    images = [
        {"image": str(image), "picture": picture and str(picture)}
        | {keys[name]: _listed(found, detected.classes) for name, found in passes.items()}
        for image, picture, passes in detected.images
    ]
    printing.print_json({"images": images, **({"results": str(request.results)} if request.results else {})})


def _print_text(detected: Detected, request: Request) -> None:
    counts = [[len(found.scores) for found in each.detections.values()] for each in detected.images]
    if request.results is None:
        rows = [[str(each.picture), *map(str, row)] for each, row in zip(detected.images, counts, strict=True)]
        header = ["Picture", *detected.images[0].detections]
        printing.print_table(f"Detections with a score from {request.shown_from:g}", header, rows)
        return
    printing.print_line(f"{sum(map(sum, counts)):,} detections in {len(counts):,} images: {request.results}")
    if request.pictures is not None:
        printing.print_line(f"Pictures, with a score from {request.shown_from:g}: {request.pictures}")
