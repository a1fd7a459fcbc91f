"""The commands that train, score, run and export a detector."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

from typer import Argument, Option

import ciou_plugin as ciou
from ciou_plugin.cli.options import (
    CHECKPOINT,
    CONFIG,
    CONVENTIONS,
    DEVICES,
    FINE_TUNING,
    JSON,
    MODEL,
    SETTINGS,
    SWAPS,
    TRAIN_FILES,
    VAL_DATA,
    VAL_FILES,
    takes,
)
from ciou_plugin.cli.printing import print_json, print_line, print_metrics, print_table, working
from ciou_plugin.errors import UserError

_LOADING = (*SETTINGS, "adapt", "stock_nms")
_TRAINING = ("work_dir", "seed", "amp", "save_best", "tensorboard", "auto_scale_lr", "max_dets")
_SCORING = ("work_dir", "max_dets", "score_thr", "plots")
_LOCAL_RANK = Option(0, "--local-rank", "--local_rank", hidden=True)  # torch's launcher also sets LOCAL_RANK


@takes(*_TRAINING, "data", "pixel_range", *SETTINGS, *TRAIN_FILES, *VAL_FILES, *SWAPS, *FINE_TUNING, *DEVICES)
def train(
    config: str = CONFIG,
    adapt: bool = Option(False, "--adapt", help="Put in our loss and NMS first, as `ciou adapt` does."),
    resume: bool = Option(
        False, "--resume", help="Go on from the last whole checkpoint, or from the one named after this flag."
    ),
    resume_from: Path | None = Option(None, hidden=True),
    local_rank: int = _LOCAL_RANK,
    as_json: bool = JSON,
    **keywords: Any,
) -> None:
    """Train or fine-tune a detector, then report its AP and AR."""
    with working():
        run = ciou.train(config, adapt=adapt, resume=resume_from or resume, **keywords)
    print_metrics(run.metrics, as_json)


@takes("show_dir", "tta", "tile", *_SCORING, *_LOADING, *VAL_DATA, *DEVICES)
def test(
    model: str = MODEL,
    checkpoint: str | None = Argument(None, metavar="CHECKPOINT", help=CHECKPOINT.help),
    out: Path | None = Option(None, metavar="FILE", help="Save the predictions: COCO .json, or MMDetection's .pkl."),
    local_rank: int = _LOCAL_RANK,
    as_json: bool = JSON,
    **keywords: Any,
) -> None:
    """Report the AP and AR of a checkpoint or an exported model, or save its results for unlabelled images."""
    keywords["work_dir"] = keywords["work_dir"] or True
    with working():
        metrics = ciou.evaluate(model, checkpoint=checkpoint, out=out, **keywords)
    print_metrics(metrics, as_json)


@takes("split", *_SCORING, *CONVENTIONS)
def evaluate(
    ground_truth: Path = Argument(
        metavar="GROUND_TRUTH", help="A COCO annotation file, a data.yaml, or a COCO, YOLO or VOC folder."
    ),
    results: Path = Argument(metavar="RESULTS", help="Detections, as a COCO results file."),
    iou_type: Literal["bbox", "segm"] = Option("bbox", help="Score boxes or masks."),
    as_json: bool = JSON,
    **keywords: Any,
) -> None:
    """AP, AR and the operating point of a results file. It needs no host and no images."""
    with working():
        metrics = ciou.evaluate(results, ground_truth, iou_type=iou_type, **keywords)
    print_metrics(metrics, as_json)


@takes("counts", "yolo", "captions", "max_dets", "tile", "pixel_range", "device", *_LOADING)
def detect(
    model: str = MODEL,
    inputs: list[str] = Argument(
        metavar="[CHECKPOINT] IMAGE...", help="The weights of a config, then images, videos or folders."
    ),
    out: Path | None = Option(None, metavar="FILE", help="Save the detections: COCO .json, or .csv."),
    show_dir: Path | None = Option(None, "--show-dir", "--work-dir", metavar="DIR", help="Where to draw."),
    score_thr: float | None = Option(
        None, help="The lowest score to keep.", show_default="the config's cuts or 0.3; all in --out"
    ),
    as_json: bool = JSON,
    **keywords: Any,
) -> None:
    """Save what a model finds in images and videos. With no file to write, draw the stock NMS beside ours."""
    from ciou_plugin.engine.detector import is_exported
    from ciou_plugin.engine.writers import TITLES

    checkpoint, paths = (None, inputs) if is_exported(model) else (inputs[0], inputs[1:])
    if not paths:
        raise UserError(f"No image follows the checkpoint {checkpoint}: give CONFIG CHECKPOINT IMAGE...")
    with tempfile.TemporaryFile("w+") as entries:  # on disk, so that memory stays flat

        def report(entry: dict[str, Any]) -> None:
            entries.write(", " * bool(entries.tell()) + json.dumps(entry))

        with working():
            keywords.update(checkpoint=checkpoint, out=out, show_dir=show_dir, score_thr=score_thr)
            done = ciou.detect(model, paths, report=report if as_json else None, **keywords)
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
        print_table(f"Found in {done.frames:,} images", header, rows)
        print_line("".join(f"\n{name.capitalize()}: {path}" for name, path in done.written.items()))
    if done.skipped:
        raise UserError(f"All else is written, but for {len(done.skipped):,} of the files. {done.skipped[0]}")


@takes("batch", "max_dets", "force", *_LOADING, *VAL_DATA)
def export(
    config: str = CONFIG,
    checkpoint: str = CHECKPOINT,
    images: list[Path] | None = Argument(
        None, metavar="IMAGE", help="Images or folders, on some of which the file is checked."
    ),
    output: Path = Option(..., "-o", "--output", metavar="MODEL.onnx", help="The file to write."),
    size: str | None = Option(None, metavar="WIDTHxHEIGHT", help="Fix all shapes, so that more runtimes load it."),
    as_json: bool = JSON,
    **keywords: Any,
) -> None:
    """Write a checkpoint as one ONNX file, with its NMS, and check it against the host."""
    with working():
        done = ciou.export(config, output, images, checkpoint=checkpoint, size=size, **keywords)
    about, path = done.metadata, done.path
    if as_json:
        checks = [check._asdict() for check in done.checks]
        print_json({"model": str(path), "outputs": done.outputs, **about, "checks": checks})
        return
    nms = ", ".join(f"{name}={value}" for name, value in about["nms"].items())
    cap = "no cap" if about["max_detections"] is None else f"at most {about['max_detections']} detections"
    print_line(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB): {', '.join(done.outputs)}.")
    print_line(f"NMS: {nms}, on the best {about['candidates']} candidates." if size else f"NMS: {nms}.")
    print_line(f"Classes: {len(about['classes'])}. Score threshold: {about['score_threshold']}, and {cap}.")
    for check in done.checks:
        print_line(
            f"Checked at the threshold {check.score_threshold}: {check.alike} of {check.boxes} detections in "
            f"{check.images} images are the host's."
        )
