"""The commands that compare, tune and simulate."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from typer import Argument, Option

import ciou_plugin as ciou
from ciou_plugin.cli.options import (
    CHECKPOINT,
    CONFIG,
    DATA_FILES,
    FINE_TUNING,
    FINISHED_RUNS,
    SETTINGS,
    VAL_DATA,
    takes,
)
from ciou_plugin.cli.printing import Output, class_table
from ciou_plugin.progress import note
from ciou_plugin.reporting.tables import Table

if TYPE_CHECKING:
    from ciou_plugin.evaluation.findings import Findings, Overview

SHOWN_STEPS = (20, 40, 80, 160, 200)  # of the simulation
_RUNS = ("work_dir", "seeds", "jobs", "device")
_DESIGN = ("precision", "max_seeds", "first_seed", "also", "amp", "threads", "max_dets", "score_thr", "group_by")


@takes(*_RUNS)
def demo(**keywords: Any) -> Output:
    """Train a small detector with GIoU and with CIoU on generated shapes, and compare losses and NMS."""
    from ciou_plugin.experiments import demo

    return _findings_output(demo.demo(**keywords))


@takes(*_RUNS, *_DESIGN, *SETTINGS, *FINE_TUNING, *FINISHED_RUNS, "data", *DATA_FILES, "pixel_range")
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
    from ciou_plugin.reporting.comparison import page, record, summary, wording

    report, text = findings.folder / page.PAGE, list[str | Table]()
    if isinstance(findings, tuple):
        found, text = record.overview(findings.comparisons), [summary.overview_table(findings.comparisons)]
    else:
        found = record.as_json(findings)
        for iou_type in findings.comparison.iou_types:
            text += summary.scores_tables(findings, iou_type, findings.headline_metrics, "AP and AR")
            text.append(summary.differences_table(findings, iou_type))
        text += ["", *found["verdict"], *found["warnings"], wording.method(findings)]
    return Output({**found, "report": report}, [*text, f"\nReport: {report}"])


@takes("work_dir", "max_dets", "group_by", "device", *SETTINGS, *VAL_DATA)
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
