"""`ciou compare`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from ciou_plugin.cli import options, output
from ciou_plugin.errors import UserError

if TYPE_CHECKING:
    from ciou_plugin.evaluation.findings import Findings
    from ciou_plugin.reporting.tables import Table

_TRAINING, _FINISHED = "What to train", "Finished runs, in place of CONFIG"
_FOR_FINISHED = {"baseline", "candidate", "data", "val_annotations", "val_images", "work_dir", "as_json"}
Seeds = Annotated[int, Option("--seeds", help="How many paired seeds.")]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, help="Runs at a time.", show_default="one for each GPU, or core")
]


def print_table(table: Table) -> None:
    if not table.grouped:
        output.print_table(table.title, table.header, table.rows, text_columns=table.align.index("r"))
        return
    for name, rows in table.groups():
        output.print_table(f"{table.title}: {name}", table.header[1:], rows)


def print_findings(findings: Findings, as_json: bool) -> None:
    from ciou_plugin.reporting.comparison import page, summary

    report = findings.folder / page.PAGE
    if as_json:
        output.print_json({**summary.as_json(findings), "report": str(report)})
        return
    for kind in findings.comparison.iou_types:
        print_table(summary.scores_table(findings, kind, ("AP", "AP75", "AR100")))
        print_table(summary.differences_table(findings, kind))
    output.print_line("\n".join(["", *summary.verdicts(findings), summary.coverage(findings), "", f"Report: {report}"]))


def _allow_only(context: Context, allowed: set[str], situation: str) -> None:
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name not in allowed and source is not None and source.name == "COMMANDLINE":
            name = "CONFIG" if parameter.name == "config" else parameter.opts[0]
            raise UserError(f"{name} has no effect {situation}: drop it.")


def compare(
    context: Context,
    config: Annotated[
        str | None,
        Argument(
            metavar="CONFIG", help="A config or recipe to train; or a comparison's folder, to rebuild its report."
        ),
    ] = None,
    seeds: Seeds = 3,
    also: Annotated[
        list[str] | None,
        Option(
            metavar="LOSS",
            help="Add iou, diou, ciou-ungated or the config's original loss. Repeat it, or use commas.",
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
    amp: options.Amp = False,
    cfg_options: options.CfgOptions = None,
    jobs: Jobs = None,
    threads: Annotated[int, Option(help="CPU threads for each run. Another count gives other runs.")] = 1,
    baseline: Annotated[
        list[str] | None,
        Option(
            metavar="RUN",
            help="A work folder or COCO results file. Repeat it, or quote a pattern, for several seeds.",
            rich_help_panel=_FINISHED,
        ),
    ] = None,
    candidate: Annotated[
        list[str] | None, Option(metavar="RUN", help="As many runs to set against them.", rich_help_panel=_FINISHED)
    ] = None,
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
    """Train CIoU and GIoU on paired seeds, and say whether they differ."""
    from ciou_plugin.experiments.compare import plan, run

    spec = options.data_spec(data, train_annotations, train_images, val_annotations, val_images)
    with output.working():
        if baseline or candidate:
            _allow_only(context, _FOR_FINISHED, "with --baseline and --candidate, whose runs are finished")
            findings = run.compare_finished(baseline or (), candidate or (), spec, work_dir)
        elif config is None:
            raise UserError(
                "Nothing is named to compare: give a CONFIG, or finished runs with --baseline and --candidate."
            )
        elif Path(config).is_dir():
            _allow_only(context, {"config", "as_json"}, f"on the report of the finished comparison in {config}")
            findings = run.rebuild(Path(config))
        else:
            design = plan.Design(seeds, _words(also), tuple(map(_weight, _words(loss_weight))), amp, threads)
            findings = run.train_and_compare(options.make_job(config, cfg_options), spec, design, work_dir, jobs)
    print_findings(findings, as_json)


def _words(values: list[str] | None) -> tuple[str, ...]:
    return tuple(word.strip().lower() for value in values or () for word in value.split(","))


def _weight(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise UserError(f"--loss-weight got {word!r}: give numbers, such as 2 or 1,2,5.") from None
