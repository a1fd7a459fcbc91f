"""The commands that train, score, run and export a detector."""

import json
import tempfile
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from typer import Argument, Context, Option

import ciou_plugin as ciou
from ciou_plugin.cli.options import (
    CHECKPOINT,
    CONFIG,
    CONVENTIONS,
    DATA_FILES,
    DEVICES,
    FINE_TUNING,
    MODEL,
    SETTINGS,
    SWAPS,
    VAL_DATA,
    takes,
)
from ciou_plugin.cli.printing import Output, metrics_text
from ciou_plugin.errors import UserError
from ciou_plugin.reporting.tables import Table

_LOADING = (*SETTINGS, "adapt", "stock_nms")
_TRAINING = ("work_dir", "seed", "amp", "save_best", "tensorboard", "auto_scale_lr", "max_dets")
_SCORING = ("work_dir", "max_dets", "score_thr", "plots")


@takes(*_TRAINING, "data", "pixel_range", *SETTINGS, *DATA_FILES, *SWAPS, *FINE_TUNING, *DEVICES)
def train(
    config: str = CONFIG,
    adapt: bool = Option(False, "--adapt", help="Put in our loss and NMS first, as `ciou adapt` does."),
    resume: bool = Option(
        False, "--resume", help="Go on from the last whole checkpoint, or from the one named after this flag."
    ),
    resume_from: Path | None = Option(None, hidden=True),
    **keywords: Any,
) -> Output:
    """Train or fine-tune a detector, then report its AP and AR."""
    run = ciou.train(config, adapt=adapt, resume=resume_from or resume, **keywords)
    return Output(run.metrics, metrics_text(run.metrics))


@takes("show_dir", "tta", "tile", *_SCORING, *_LOADING, *VAL_DATA, *DEVICES)
def test(
    model: str = MODEL,
    checkpoint: str | None = Argument(None, metavar="CHECKPOINT", help=CHECKPOINT.help),
    out: Path | None = Option(None, metavar="FILE", help="Save the predictions: COCO .json, or MMDetection's .pkl."),
    **keywords: Any,
) -> Output:
    """Report the AP and AR of a checkpoint or an exported model, or save its results for unlabelled images."""
    keywords["work_dir"] = keywords["work_dir"] or True
    metrics = ciou.evaluate(model, checkpoint=checkpoint, out=out, **keywords)
    return Output(metrics, metrics_text(metrics))


@takes("split", *_SCORING, *CONVENTIONS)
def evaluate(
    ground_truth: Path = Argument(
        metavar="GROUND_TRUTH", help="A COCO annotation file, a data.yaml, or a COCO, YOLO or VOC folder."
    ),
    results: Path = Argument(metavar="RESULTS", help="Detections, as a COCO results file."),
    iou_type: Literal["bbox", "segm"] = Option("bbox", help="Score boxes or masks."),
    **keywords: Any,
) -> Output:
    """AP, AR and the operating point of a results file. It needs no host and no images."""
    metrics = ciou.evaluate(results, ground_truth, iou_type=iou_type, **keywords)
    return Output(metrics, metrics_text(metrics))


@takes("counts", "yolo", "captions", "max_dets", "tile", "pixel_range", "device", *_LOADING)
def detect(
    context: Context,
    model: str = MODEL,
    inputs: list[str] = Argument(
        metavar="[CHECKPOINT] IMAGE...", help="The weights of a config, then images, videos or folders."
    ),
    out: Path | None = Option(None, metavar="FILE", help="Save the detections: COCO .json, or .csv."),
    show_dir: Path | None = Option(None, "--show-dir", "--work-dir", metavar="DIR", help="Where to draw."),
    score_thr: float | None = Option(
        None, help="The lowest score to keep.", show_default="the config's cuts or 0.3; all in --out"
    ),
    **keywords: Any,
) -> Output:
    """Save what a model finds in images and videos. With no file to write, draw the stock NMS beside ours."""
    from ciou_plugin.engine.detector import is_exported
    from ciou_plugin.engine.writers import TITLES

    checkpoint, paths = (None, inputs) if is_exported(model) else (inputs[0], inputs[1:])
    if not paths:
        raise UserError(f"No image follows the checkpoint {checkpoint}: give CONFIG CHECKPOINT IMAGE...")
    entries = tempfile.SpooledTemporaryFile(2**20, "w+")  # noqa: SIM115  (a long list goes to disk until it is printed)

    def report(entry: dict[str, Any]) -> None:
        entries.write(",\n" * bool(entries.tell()) + json.dumps(entry))

    keywords.update(checkpoint=checkpoint, out=out, show_dir=show_dir, score_thr=score_thr)
    done = ciou.detect(model, paths, report=report if context.params["as_json"] else None, **keywords)
    entries.seek(0)
    about = json.dumps({**done.written, "skipped": done.skipped}, default=str)
    columns = zip(done.classes, done.cuts, *done.totals.values(), strict=True)
    rows = [[name, f"{cut:g}", *map("{:,}".format, found)] for name, cut, *found in columns if any(found)]
    header = ["Class", "Score from", *(TITLES[name] for name in done.totals)]
    table = Table(f"Found in {done.frames:,} images", header, rows)
    skipped = f"All else is written, but for {len(done.skipped):,} of the files."
    failure = UserError(f"{skipped} {done.skipped[0]}") if done.skipped else None
    written = [f"{name.capitalize()}: {path}" for name, path in done.written.items()]
    return Output(chain([about[:-1], ', "images": ['], entries, ["]}\n"]), [table, "", *written], failure)


@takes("batch", "max_dets", "force", *_LOADING, *VAL_DATA)
def export(
    config: str = CONFIG,
    checkpoint: str = CHECKPOINT,
    images: list[Path] | None = Argument(
        None, metavar="IMAGE", help="Images or folders, on some of which the file is checked."
    ),
    output: Path = Option(..., "-o", "--output", metavar="MODEL.onnx", help="The file to write."),
    size: str | None = Option(None, metavar="WIDTHxHEIGHT", help="Fix all shapes, so that more runtimes load it."),
    **keywords: Any,
) -> Output:
    """Write a checkpoint as one ONNX file, with its NMS, and check it against the host."""
    done = ciou.export(config, output, images, checkpoint=checkpoint, size=size, **keywords)
    about, path = done.metadata, done.path
    nms = ", ".join(f"{name}={value}" for name, value in about["nms"].items())
    cap = "no cap" if about["max_detections"] is None else f"at most {about['max_detections']} detections"
    lines = [
        f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB): {', '.join(done.outputs)}.",
        f"NMS: {nms}, on the best {about['candidates']} candidates." if size else f"NMS: {nms}.",
        f"Classes: {len(about['classes'])}. Score threshold: {about['score_threshold']}, and {cap}.",
    ]
    for check in done.checks:
        lines.append(
            f"Checked at the threshold {check.score_threshold}: {check.alike} of {check.boxes} detections in "
            f"{check.images} images are the host's."
        )
    checks = [check._asdict() for check in done.checks]
    return Output({"model": path, "outputs": done.outputs, **about, "checks": checks}, lines)
