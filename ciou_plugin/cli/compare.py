"""`ciou compare`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from ciou_plugin.cli import options, output
from ciou_plugin.errors import UserError
from ciou_plugin.ops.loss_table import LOSSES

if TYPE_CHECKING:
    from ciou_plugin.evaluation.findings import Findings

_TRAINING, _FINISHED = "What to train", "Finished runs, in place of CONFIG"
_FOR_ANY = {"group_by", "max_dets", "score_thr", "whole_split", "as_json"}
_FOR_FINISHED = {"baseline", "candidate", "data", "val_annotations", "val_images", "work_dir", *_FOR_ANY}


def print_findings(findings: Findings, as_json: bool) -> None:
    from ciou_plugin.reporting.comparison import page, record, summary, wording

    report = findings.folder / page.PAGE
    if as_json:
        output.print_json({**record.as_json(findings), "report": str(report)})
        return
    for iou_type in findings.comparison.iou_types:
        for table in summary.scores_tables(findings, iou_type, findings.headline_metrics):
            output.print_report_table(table)
        output.print_report_table(summary.differences_table(findings, iou_type))
    sentences = [*wording.headlines(findings), *wording.warnings(findings), wording.method(findings)]
    output.print_line("\n".join(["", *sentences, "", f"Report: {report}"]))


def _allow_only(context: Context, allowed: set[str], situation: str) -> None:
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name not in allowed and source is not None and source.name == "COMMANDLINE":
            name = "CONFIG" if parameter.name == "configs" else parameter.opts[0]
            raise UserError(f"{name} has no effect {situation}: drop it.")


def compare(
    context: Context,
    configs: Annotated[
        list[str] | None,
        Argument(
            metavar="CONFIG...",
            help="One config, to train with GIoU and CIoU; several, to set against the first; "
            "or a comparison's folder, to rebuild its report.",
        ),
    ] = None,
    seeds: options.Seeds = 3,
    also: Annotated[
        list[str] | None,
        Option(
            metavar="LOSS",
            help=f"Add {', '.join(name for name in LOSSES if name not in ('giou', 'ciou'))}, a registered loss by its "
            "class name, or the config's original loss. Repeat it, or use commas.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    loss_weight: Annotated[
        list[str] | None,
        Option(
            metavar="WEIGHT",
            help="Train every loss at this weight. Repeat it, or use commas, for a sweep.",
            show_default="the config's",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    weights: options.Weights = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    amp: options.Amp = False,
    cfg_options: options.CfgOptions = None,
    jobs: options.Jobs = None,
    threads: Annotated[int, Option(help="CPU threads for each run. Another count gives other runs.")] = 1,
    baseline: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]RUN",
            help="A work folder or COCO results file. Repeat it, or quote a pattern, for several seeds.",
            rich_help_panel=_FINISHED,
        ),
    ] = None,
    candidate: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]RUN", help="Runs to set against them. Each NAME is a row.", rich_help_panel=_FINISHED),
    ] = None,
    whole_split: Annotated[
        bool,
        Option(
            "--whole-split",
            help="Give a verdict although a file has no detection on many images: it was made on all of them.",
            rich_help_panel=_FINISHED,
        ),
    ] = False,
    group_by: options.GroupBy = None,
    max_dets: options.MaxDets = None,
    score_thr: options.ScoreThreshold = None,
    work_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Where to save. Finished runs there are reused.",
            show_default="work_dirs/compare_CONFIG",
        ),
    ] = None,
    as_json: options.Json = False,
    data: options.Data = None,
    train_annotations: options.TrainAnnotations = None,
    train_images: options.TrainImages = None,
    val_annotations: options.ValAnnotations = None,
    val_images: options.ValImages = None,
) -> None:
    """Train losses or configs on paired seeds, and say whether they differ."""
    from ciou_plugin.evaluation.comparison import Scoring
    from ciou_plugin.evaluation.metrics import check_settings
    from ciou_plugin.experiments.compare import plan, run

    check_settings(max_dets, score_thr)
    spec = options.data_spec(data, train_annotations, train_images, val_annotations, val_images)
    spec = replace(spec, group_pattern=group_by)
    scoring = {
        "group_pattern": group_by,
        "max_dets": max_dets,
        "score_threshold": score_thr,
        "whole_split": whole_split or None,
    }
    given: dict[str, Any] = {name: value for name, value in scoring.items() if value is not None}
    with output.working():
        if baseline or candidate:
            _allow_only(context, _FOR_FINISHED, "with --baseline and --candidate, whose runs are finished")
            findings = run.compare_finished(baseline or (), candidate or (), spec, work_dir, Scoring(**given))
        elif not configs:
            raise UserError(
                "Nothing is named to compare: give a CONFIG, or finished runs with --baseline and --candidate."
            )
        elif len(configs) == 1 and Path(configs[0]).is_dir():
            _allow_only(context, {"configs", *_FOR_ANY}, f"on the report of the finished comparison in {configs[0]}")
            findings = run.rebuild(Path(configs[0]), **given)
        elif runs := [each for each in configs if Path(each).is_dir() or each.endswith(".json")]:
            raise UserError(f"{runs[0]} is not a config: name finished runs with --baseline and --candidate.")
        elif whole_split:
            raise UserError("--whole-split has no effect on runs that are trained here: drop it.")
        else:
            design = plan.Design(seeds, _words(also), tuple(map(_weight, _words(loss_weight))), amp, threads)
            to_train = [
                options.make_job(
                    config, cfg_options, max_dets=max_dets, weights=weights, epochs=epochs, batch_size=batch_size
                )
                for config in configs
            ]
            findings = run.train_and_compare(to_train, spec, design, work_dir, jobs, Scoring(**given))
    print_findings(findings, as_json)


def _words(values: list[str] | None) -> tuple[str, ...]:
    return tuple(word.strip() for value in values or () for word in value.split(","))


def _weight(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise UserError(f"--loss-weight got {word!r}: give numbers, such as 2 or 1,2,5.") from None
