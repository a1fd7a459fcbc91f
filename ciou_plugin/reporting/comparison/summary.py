"""What a comparison found, in tables."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.bootstrap import AP_AT_EACH_IOU
from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.convergence import Arrival, delay
from ciou_plugin.evaluation.findings import Findings
from ciou_plugin.evaluation.interval import Difference
from ciou_plugin.evaluation.mistakes import ERROR_TYPES
from ciou_plugin.reporting.comparison.wording import IOU_TYPES, leading, paired_by_seed, question
from ciou_plugin.reporting.tables import MARKS, NOT_DEFINED, Table, interval, points, signed

SIZES = {"APs": "Small", "APm": "Medium", "APl": "Large"}
PAPER_COLUMNS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
COLUMNS = ("Difference", "95% interval", "p", "Verdict")


def _mean(values: Sequence[float | None], write: Callable[[float], str] = points) -> str:
    known = [value for value in values if value is not None]
    return write(statistics.mean(known)) if known else NOT_DEFINED


def _spread(values: list[float], found: Difference | None) -> str:
    mark = MARKS.get(found.verdict, "") if found else ""
    return _mean(values) + mark + (f" ± {points(statistics.stdev(values))}" if len(values) > 1 else "")


def scores_tables(
    findings: Findings, iou_type: IouType, columns: Sequence[str] = PAPER_COLUMNS, measure: str = "AP"
) -> list[Table]:
    """One for each NMS. Each row is set against its baseline, where all the columns have verdicts."""
    spread = f", mean ± standard deviation of {findings.seeds} seeds" if findings.seeds > 1 else ""
    setups, tables = findings.comparison.setups, []
    judged = set(columns) <= findings.sample.units.keys()
    own = [each for each in findings.comparison.contrasts if each.topic != "Loss and NMS"]
    contrasts = {setups[each.candidate]: each for each in reversed(own) if judged}
    for nms in dict.fromkeys(setup.nms for setup in setups):
        rows, baselines = [], []
        for setup in (setup for setup in setups if setup.nms == nms):
            found = findings.differences[contrasts[setup]][iou_type] if setup in contrasts else {}
            figures = [_spread(findings.over_seeds(setup, iou_type, each), found.get(each)) for each in columns]
            if columns is PAPER_COLUMNS:
                figures.append(f"{signed(ap.mean)} ({interval(ap)})" if (ap := found.get("AP")) else "")
            rows.append([setup.model + (f" ({setup.diverged} diverged)" if setup.diverged else ""), *figures])
            if found:
                baseline = setups[contrasts[setup].baseline]
                baselines.append(baseline.model if baseline.nms == nms else f"the same row with {baseline.nms}")
        title = f"{IOU_TYPES[iou_type]} {measure}" + (f" with {nms}" if nms else "") + spread
        header = ["Model", *columns, *["ΔAP (95% interval)"] * (columns is PAPER_COLUMNS)]
        note = f"↑ and ↓ mark a clear difference (p < 0.05) from {' or '.join(dict.fromkeys(baselines))}."
        tables.append(Table(title, header, rows, note if baselines else ""))
    return tables


def other_scores_tables(findings: Findings, iou_type: IouType) -> list[Table]:
    recalls = [name for name in findings.sample.summary if "AR" in name]
    tables = scores_tables(findings, iou_type, AP_AT_EACH_IOU, "AP at each IoU")
    return tables + scores_tables(findings, iou_type, recalls, "AR")


def training_tables(findings: Findings) -> list[Table]:
    """One table, or none if the runs kept no record of their steps."""
    rows = []
    for setup in findings.scored:
        if runs := [run.steps for run in findings.finished(setup, findings.comparison.iou_types[0]) if run.steps]:
            losses = [step["loss"] for steps in runs for step in steps[len(steps) * 9 // 10 :]]
            seconds = statistics.median(step["seconds"] for steps in runs for step in steps)
            rows.append([setup.model, _mean(losses, "{:.4f}".format), f"{1000 * seconds:,.1f}"])
    note = (
        "The loss is the sum of all terms, over the last tenth of training. Box losses have different scales, so a "
        "lower one is no better. The time is the median, with data loading, beside whatever else was running."
    )
    return [Table("Training", ["Model", "Final loss", "Step (ms)"], rows, note)] if rows else []


def _cells(findings: Findings, contrast: Contrast, found: Difference | None) -> list[str]:
    if found is None:
        return [NOT_DEFINED] * 3 + ["no verdict" if contrast in findings.withheld else "too few images"]
    return [signed(found.mean), interval(found), "<0.001" if found.p < 0.001 else f"{found.p:.3f}", found.verdict]


def differences_table(findings: Findings, iou_type: IouType, metric: str = "AP") -> Table:
    rows = [
        [question(findings, contrast), *_cells(findings, contrast, found[iou_type][metric])]
        for contrast, found in findings.differences.items()
    ]
    return Table(f"{IOU_TYPES[iou_type]} differences in {metric}", ["Comparison", *COLUMNS], rows)


def seeds_table(findings: Findings, iou_type: IouType) -> Table:
    setups, paired = findings.comparison.setups, paired_by_seed(findings)
    columns = [findings.over_seeds(setup, iou_type, "AP") for setup in setups]
    rows = [
        [f"Seed {run.seed}" if paired else f"Run {at + 1}", *(points(column[at]) for column in columns)]
        for at, run in enumerate(setups[0].runs)
    ]
    return Table(f"{IOU_TYPES[iou_type]} AP of each run", ["", *(setup.name for setup in setups)], rows)


def _iterations(arrival: Arrival | None, sign: str = "") -> list[str]:
    if arrival is None:
        return ["", ""]
    if arrival.mean is None:
        never = arrival.per_seed.count(None)
        return ["", ""] if sign else ["not reached", f"in {never} of {len(arrival.per_seed)} runs"]
    ends = [end if sign else max(end, 0) for end in arrival.interval or ()]
    mean, *bounds = (f"{round(value):{sign},}".replace("-", "−") for value in (arrival.mean, *ends))
    return [f"≤ {mean}" if arrival.at_most else mean, " to ".join(bounds)]


def convergence_tables(findings: Findings, iou_type: IouType) -> list[Table]:
    first, tables = findings.comparison.setups[0], []
    for share, (target, arrivals) in findings.arrivals(iou_type).items():
        rows = []
        for setup, each in arrivals.items():
            later = delay(arrivals[first], each) if setup != first and first in arrivals else None
            rows.append([setup.model, *_iterations(each), *_iterations(later, "+")])
        name = IOU_TYPES[iou_type].lower()
        title = f"Iterations to {share:.0%} of {first.model}'s final {name} AP ({points(target)})"
        note = "Each run is read off the straight line between two validations. "
        note += "The intervals cover the seeds alone, and are not corrected for the number of rows."
        if any(each.at_most for each in arrivals.values()):
            note += " ≤ marks a row with a run that was there by its first validation: validate earlier to see when."
        header = ["Model", "Iterations", "95% interval", "Difference", "95% interval"]
        tables.append(Table(title, header, rows, note))
    return tables


def errors_table(findings: Findings, iou_type: IouType) -> Table:
    rows = []
    for setup in findings.scored:
        runs = [run.error_types for run in findings.finished(setup, iou_type) if run.error_types]
        rows.append([setup.name, *(_mean([run[name] for run in runs]) for name in ERROR_TYPES)])
    note = "TIDE's error types: the AP50 that a row would gain if each were fixed, as the mean of its finished runs."
    if any(NOT_DEFINED in row[1:] for row in rows):
        note += " A row has none if it has no detections, or too many in each image to set against every object."
    return Table(f"{IOU_TYPES[iou_type]} AP50 lost to each error", ["Model", *ERROR_TYPES.values()], rows, note)


def operating_table(findings: Findings, iou_type: IouType) -> Table:
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "Score": ("score_threshold", "{:.3f}".format),
        "Precision": ("precision", points),
        "Recall": ("recall", points),
        "F1": ("f1", points),
        "Duplicates": ("duplicates", "{:,.1f}".format),
        "Count error": ("count_error", "{:.2f}".format),
    }
    rows = []
    for setup in findings.scored:
        runs = [run.scores.operating_point for run in findings.finished(setup, iou_type)]
        cells = [_mean([getattr(run, name) for run in runs], write) for name, write in columns.values()]
        rows.append([setup.name, *cells])
    given = findings.comparison.scoring.score_threshold
    note = (
        f"Each run is cut at {'the score of its best F1' if given is None else f'the score {given}'}, and judged at "
        "IoU 0.5. The count error is the mean for an image. The figures are means of the finished runs."
    )
    return Table(f"{IOU_TYPES[iou_type]} operating point", ["Model", *columns], rows, note)


def breakdown(findings: Findings, contrast: Contrast, iou_type: IouType) -> dict[str, dict[str, Difference | None]]:
    """Differences in AP, by "size" and by "class"."""
    found = findings.differences[contrast][iou_type]
    by_class = {name: found[label] for label, name in enumerate(findings.dataset.classes)}
    return {"size": {size: found[metric] for metric, size in SIZES.items()}, "class": by_class}


def breakdown_tables(findings: Findings, contrast: Contrast, iou_type: IouType) -> list[Table]:
    return [
        Table(
            f"{IOU_TYPES[iou_type]} AP by {by}: {question(findings, contrast)}",
            [by.capitalize(), *COLUMNS],
            [[name, *_cells(findings, contrast, difference)] for name, difference in rows.items()],
        )
        for by, rows in breakdown(findings, contrast, iou_type).items()
    ]


def leading_differences(
    named: dict[str, Findings],
) -> Iterator[tuple[str, Findings, Contrast, IouType, Difference | None]]:
    """The differences in AP of which the verdicts of several comparisons speak, each after its label."""
    for name, findings in named.items():
        for contrast in leading(findings):
            for iou_type, found in findings.differences[contrast].items():
                label = f"{name}: " * bool(name) + question(findings, contrast) + ", masks" * (iou_type == "segm")
                yield label, findings, contrast, iou_type, found["AP"]


def overview_table(named: dict[str, Findings]) -> Table:
    rows = []
    for label, findings, contrast, iou_type, found in leading_differences(named):
        ap = _mean(findings.over_seeds(findings.sides(contrast)[1], iou_type, "AP"))
        rows.append([label, str(findings.seeds), ap, *_cells(findings, contrast, found)])
    return Table("Differences in AP", ["Comparison", "Seeds", "AP", *COLUMNS], rows)
