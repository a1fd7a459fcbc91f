"""`ciou test`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from ciou_plugin.cli import options, output
from ciou_plugin.errors import UserError

if TYPE_CHECKING:
    from ciou_plugin.engine.test import Outcome


def test(
    context: Context,
    config: options.Model,
    checkpoint: Annotated[str | None, Argument(metavar="[CHECKPOINT]", help=options.CHECKPOINT_HELP)] = None,
    work_dir: options.WorkDir = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Also save the predictions here: COCO .json, or MMDetection's .pkl.")
    ] = None,
    show_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Draw each image's detections into this folder.")
    ] = None,
    tta: Annotated[bool, Option("--tta", help="Use test-time augmentation.")] = False,
    max_dets: options.MaxDets = None,
    score_thr: options.ScoreThreshold = None,
    cfg_options: options.CfgOptions = None,
    as_json: options.Json = False,
    data: options.Data = None,
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
    adapt: options.OurNms = False,
    stock_nms: options.StockNms = False,
    device: options.Device = None,
    gpus: options.Gpus = 1,
    launcher: options.LauncherOption = None,
    local_rank: options.LocalRank = 0,
) -> None:
    """Report the AP and AR of a checkpoint or an exported model, or save its results for a split with no labels."""
    from ciou_plugin.engine import processes
    from ciou_plugin.engine.test import Request, run_exported, run_test

    spec = options.data_spec(data, val_annotations=val_annotations, val_images=val_images)
    request = Request(work_dir, out, show_dir, max_dets, score_thr)
    outcome: Outcome | None
    if options.is_exported(context, config):
        with output.working():
            outcome = run_exported(Path(config), spec, request)
    elif checkpoint is None:
        raise UserError(f"No checkpoint follows {config}: give a file, an address, or zoo for the model zoo's weights.")
    else:
        job = options.make_job(config, cfg_options, options.nms_swap(adapt, stock_nms), tta)
        processes.start(gpus, launcher and launcher.value, device, context.obj)
        with output.working():
            outcome = run_test(job, checkpoint, spec, request)
    if outcome is not None:
        print_outcome(outcome, as_json, out)


def print_outcome(outcome: Outcome, as_json: bool, out: Path | None = None) -> None:
    from ciou_plugin.engine.workdir import METRICS, RESULTS
    from ciou_plugin.evaluation.metrics import scores_as_json

    about: dict[str, Any] = {"checkpoint": str(outcome.checkpoint), "work_dir": str(outcome.work_dir)}
    if not outcome.scores:
        results, counts = out or Path(about["work_dir"], RESULTS), (len(outcome.results), len(outcome.detections))
        if as_json:
            output.print_json({**about, "scored": False, "results": str(results), "images": counts[1]})
        else:
            output.print_line("Nothing was scored, as the split has no labels.")
            output.print_line(f"{counts[0]:,} detections in {counts[1]:,} images: {results}")
        return
    if best := outcome.best:
        about["best"] = {**scores_as_json(best.scores), "checkpoint": str(best.checkpoint)}
    output.print_scores(outcome.scores, as_json, **about)
    if as_json:
        return
    if best:
        header = ["", "File", *(f"{output.IOU_TYPES[iou_type]}, AP" for iou_type in outcome.scores)]
        rows = [
            [name, str(each.checkpoint), *(output.percent(scores.summary["AP"]) for scores in each.scores.values())]
            for name, each in (("Last", outcome), ("Best", best))
        ]
        output.print_table("Checkpoints (the tables above are the last one's)", header, rows, text_columns=2)
    output.print_line(f"\nCheckpoint: {outcome.checkpoint}\n{METRICS} and {RESULTS}: {outcome.work_dir}")
