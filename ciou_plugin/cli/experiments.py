"""The commands that compare, tune and simulate."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from typer import Argument, Option

import ciou_plugin as ciou
from ciou_plugin.cli.options import (
    CHECKPOINT,
    CONFIG,
    FINE_TUNING,
    FINISHED_RUNS,
    JSON,
    SETTINGS,
    TRAIN_FILES,
    VAL_DATA,
    VAL_FILES,
    takes,
)
from ciou_plugin.cli.printing import print_classes, print_json, print_line, print_report_table, print_table, working
from ciou_plugin.progress import note

if TYPE_CHECKING:
    from ciou_plugin.evaluation.findings import Findings, Overview

SHOWN_STEPS = (20, 40, 80, 160, 200)  # of the simulation
_RUNS = ("work_dir", "seeds", "jobs", "device")
_DESIGN = ("precision", "max_seeds", "first_seed", "also", "amp", "threads", "max_dets", "score_thr", "group_by")


@takes(*_RUNS)
def demo(as_json: bool = JSON, **keywords: Any) -> None:
    """Train a small detector with GIoU and with CIoU on generated shapes, and compare losses and NMS."""
    from ciou_plugin.experiments import demo

    with working():
        findings = demo.demo(**keywords)
    _print_findings(findings, as_json)


@takes(*_RUNS, *_DESIGN, *SETTINGS, *FINE_TUNING, *FINISHED_RUNS, "data", *TRAIN_FILES, *VAL_FILES, "pixel_range")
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
    as_json: bool = JSON,
    **keywords: Any,
) -> None:
    """Train losses or configs on paired seeds, and say whether they differ."""
    with working():
        findings = ciou.compare(configs, loss_weight=loss_weight, split=split, **keywords)
    _print_findings(findings, as_json)


def _print_findings(findings: "Findings | Overview", as_json: bool) -> None:
    from ciou_plugin.reporting.comparison import page, record, summary, wording

    report = findings.folder / page.PAGE
    if as_json:
        found = record.overview(findings.comparisons) if isinstance(findings, tuple) else record.as_json(findings)
        print_json({**found, "report": str(report)})
        return
    if isinstance(findings, tuple):
        print_report_table(summary.overview_table(findings.comparisons))
    else:
        for iou_type in findings.comparison.iou_types:
            for table in summary.scores_tables(findings, iou_type, findings.headline_metrics, "AP and AR"):
                print_report_table(table)
                print_line(table.note)
            print_report_table(summary.differences_table(findings, iou_type))
        sentences = [*wording.verdicts(findings), *wording.warnings(findings), wording.method(findings)]
        print_line("\n".join(["", *sentences]))
    print_line(f"\nReport: {report}")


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
    as_json: bool = JSON,
    **keywords: Any,
) -> None:
    """Find the NMS settings that serve you best, from one pass of the network, and write them as a config."""
    from ciou_plugin.experiments.tune import summary

    with working():
        tuning = ciou.tune_nms(config, checkpoint=checkpoint, output=output, metric=metric, **keywords)
    if as_json:
        print_json(summary.as_json(tuning))
        return
    print_report_table(table := summary.table(tuning))
    if metric != "ap":
        print_classes("With the config's cuts", tuning.scores.classes_at_cut)
    nms = " ".join(f"{name}={value}" for name, value in tuning.nms.in_effect().items())
    about = f"Its NMS: {nms}\nConfig: {tuning.config}\nPlot: {tuning.plot}"
    print_line("\n" + "\n\n".join(filter(None, [table.note, tuning.advice, about])))


@takes("work_dir")
def simulate(
    gradients: Literal["true", "published"] = Option(
        "true", help="The losses' true gradients, or the directions that the paper's authors derived."
    ),
    points: int = Option(5000, min=10, max=200_000, help="Start points, with 343 cases each."),
    as_json: bool = JSON,
    **keywords: Any,
) -> None:
    """The DIoU paper's convergence experiment for every loss, with pictures of the losses."""
    if os.environ.pop("NUMBA_DISABLE_JIT", "0") != "0":
        note("The simulation exists only as compiled code, so NUMBA_DISABLE_JIT does not apply to it.")
    from ciou_plugin.experiments.simulate.cases import LOSSES
    from ciou_plugin.experiments.simulate.run import run

    with working():
        summary = run(points, gradients == "published", **keywords)
    if as_json:
        print_json(summary)
        return
    rows = [
        [LOSSES[name].title, *(f"{curve[step]:.4f}" for step in SHOWN_STEPS), f"{summary['total_error'][name]:,.0f}"]
        for name, curve in summary["mean_error"].items()
    ]
    header = ["Loss", *(f"Step {step}" for step in SHOWN_STEPS), "Final total"]
    print_table(f"Mean error in {summary['cases']:,} cases, with {gradients} gradients", header, rows)
    print_line(f"\nThe pictures and simulation.json are in {summary['work_dir']}")
