"""The commands, but for those of `ciou data`. Each calls the Python API, and says what to show of the result."""

import json
import os
import tempfile
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from typer import Argument, Context, Option

import ciou_plugin as ciou
from ciou_plugin.cli.options import CONVENTIONS, DATA, DEVICES, FINE_TUNING, FINISHED_RUNS, SWAPS, VAL_DATA, takes
from ciou_plugin.cli.printing import Output, class_table, metrics_text
from ciou_plugin.errors import UserError
from ciou_plugin.progress import note
from ciou_plugin.reporting.tables import Table

if TYPE_CHECKING:
    from ciou_plugin.evaluation.findings import Findings, Overview

CONFIG = Argument(metavar="CONFIG", help="A config file, a shipped recipe, or a mmdet:: or detectron2:: name.")
MODEL = Argument(metavar="CONFIG", help="A config file, a shipped recipe, a model-zoo name, or a MODEL.onnx.")
CHECKPOINT = Argument(metavar="CHECKPOINT", help="The weights: a file, a work folder, a web address, or zoo.")
SHOWN_STEPS = (20, 40, 80, 160, 200)  # of the simulation

_SETTINGS = ("cfg_options", "imports")
_LOADING = (*_SETTINGS, "adapt", "stock_nms")
_TRAINING = ("work_dir", "seed", "amp", "save_best", "tensorboard", "auto_scale_lr", "max_dets")
_SCORING = ("work_dir", "max_dets", "score_thr", "plots")
_RUNS = ("work_dir", "seeds", "jobs", "device")
_DESIGN = ("precision", "max_seeds", "first_seed", "also", "amp", "threads", "max_dets", "score_thr", "group_by")


@takes(*_TRAINING, *_SETTINGS, *DATA, *SWAPS, *FINE_TUNING, *DEVICES)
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
    metrics = ciou.train(config, adapt=adapt, resume=resume_from or resume, **keywords).metrics
    return Output(metrics, metrics_text(metrics))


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
    lines = [f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB): {', '.join(done.outputs)}."]
    lines += [f"  {key}: {value}" for key, value in about.items() if key != "classes" and value is not None]
    for check in done.checks:
        lines.append(
            f"Checked at the threshold {check.score_threshold}: {check.alike} of {check.boxes} detections in "
            f"{check.images} images are the host's."
        )
    checks = [check._asdict() for check in done.checks]
    return Output({"model": path, "outputs": done.outputs, **about, "checks": checks}, lines)


@takes("force", *_SETTINGS, *SWAPS)
def adapt(
    config: str = CONFIG,
    output: Path = Option(..., "--output", "-o", metavar="FILE", help="The config to write."),
    reset_nms: bool = Option(False, "--reset-nms", help="Replace its settings of our NMS by the recipes'."),
    merge_only: bool = Option(
        False, "--merge-only", help="Keep the stock NMS's boxes and scores, and only place them better."
    ),
    **keywords: Any,
) -> Output:
    """Write a short config that puts our loss and NMS into a stock one."""
    own = ciou.load_config(config, keywords["cfg_options"], keywords["imports"])
    adapted = own.adapted(keywords["loss"], keywords["loss_weight"], keywords["nms_only"], reset_nms, merge_only)
    adapted.save(output, keywords["force"])
    changes = adapted.changes or ["Nothing to change: the config already has what was asked for."]
    return Output({"config": output, "changes": changes}, [*changes, f"Wrote {output}"])


@takes()
def recipes(**keywords: Any) -> Output:
    """List the shipped recipes. Any command takes their names in place of a config file."""
    from ciou_plugin.hosts.recipes import shipped

    rows = []
    for name, path in shipped().items():
        first_comment = path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        rows.append({"name": name, "summary": first_comment, "path": str(path)})
    title = "Recipes (without its host, a name means MMDetection's if that is installed and has one)"
    table = Table(title, ["Name", "Detector"], [[row["name"], row["summary"]] for row in rows])
    return Output({"recipes": rows}, [table])


@takes(*_RUNS)
def demo(**keywords: Any) -> Output:
    """Train a small detector with GIoU and with CIoU on generated shapes, and compare losses and NMS."""
    from ciou_plugin.experiments import demo

    return _findings_output(demo.demo(**keywords))


@takes(*_RUNS, *_DESIGN, *_SETTINGS, *FINE_TUNING, *FINISHED_RUNS, *DATA)
def compare(
    configs: list[str] | None = Argument(
        None,
        metavar="CONFIG",
        help="One config, to train with GIoU and CIoU; several, to set against the first; "
        "a comparison's folder, to rebuild its report; or several folders, for one table.",
    ),
    loss_weight: list[str] | None = Option(
        None, metavar="WEIGHT", help="Train every loss at this weight. Repeat it, or use commas, for a sweep."
    ),
    split: str | None = Option(None, metavar="val|test", help="The split to score.", show_default="val"),
    **keywords: Any,
) -> Output:
    """Train losses or configs on paired seeds, and say whether they differ."""
    return _findings_output(ciou.compare(configs, loss_weight=loss_weight, split=split, **keywords))


def _findings_output(findings: "Findings | Overview") -> Output:
    from ciou_plugin.reporting.comparison import page, summary, wording

    report, text = findings.folder / page.PAGE, list[str | Table]()
    found = json.loads((findings.folder / page.RECORD).read_bytes())
    if isinstance(findings, tuple):  # an overview
        text.append(summary.overview_table(findings.comparisons))
    else:
        for iou_type in findings.comparison.iou_types:
            text += summary.scores_tables(findings, iou_type, findings.headline_metrics, "AP and AR")
            text.append(summary.differences_table(findings, iou_type))
        text += ["", *found["verdict"], *found["warnings"], wording.method(findings)]
    return Output({**found, "report": report}, [*text, f"\nReport: {report}"])


@takes("work_dir", "max_dets", "group_by", "device", *_SETTINGS, *VAL_DATA)
def tune_nms(
    config: str = CONFIG,
    checkpoint: str = CHECKPOINT,
    output: Path | None = Option(
        None, "--output", "-o", metavar="FILE", help="The config to write.", show_default="in the work folder"
    ),
    metric: Literal["ap", "f1", "count"] = Option(
        "ap", help="The aim: box AP; or F1 or the count error, for which each class gets a cut too."
    ),
    **keywords: Any,
) -> Output:
    """Find the NMS settings that serve you best, from one pass of the network, and write them as a config."""
    from ciou_plugin.experiments.tune import summary

    tuning = ciou.tune_nms(config, checkpoint=checkpoint, output=output, metric=metric, **keywords)
    tables = [summary.table(tuning)]
    if metric != "ap":
        tables.append(class_table("With the config's cuts", tuning.scores.per_class))
    nms = " ".join(f"{name}={value}" for name, value in tuning.nms.in_effect().items())
    about = f"\n{tuning.advice}\n\nIts NMS: {nms}\nConfig: {tuning.config}\nPlot: {tuning.plot}"
    return Output(summary.as_json(tuning), [*tables, about])


@takes("work_dir")
def simulate(
    gradients: Literal["true", "published"] = Option(
        "true", help="The losses' true gradients, or the directions that the paper's authors derived."
    ),
    points: int = Option(5000, min=10, max=200_000, help="Start points, with 343 cases each."),
    **keywords: Any,
) -> Output:
    """The DIoU paper's convergence experiment for every loss, with pictures of the losses."""
    if os.environ.pop("NUMBA_DISABLE_JIT", "0") != "0":
        note("The simulation exists only as compiled code, so NUMBA_DISABLE_JIT does not apply to it.")
    from ciou_plugin.experiments.simulate.cases import LOSSES
    from ciou_plugin.experiments.simulate.run import run

    summary = run(points, gradients == "published", **keywords)
    rows = [
        [LOSSES[name].title, *(f"{curve[step]:.4f}" for step in SHOWN_STEPS), f"{summary['total_error'][name]:,.0f}"]
        for name, curve in summary["mean_error"].items()
    ]
    header = ["Loss", *(f"Step {step}" for step in SHOWN_STEPS), "Final total"]
    table = Table(f"Mean error in {summary['cases']:,} cases, with {gradients} gradients", header, rows)
    return Output(summary, [table, f"\nThe pictures and simulation.json are in {summary['work_dir']}"])
