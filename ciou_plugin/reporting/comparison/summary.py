"""What a comparison found, in tables."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.bootstrap import AP_AT_EACH_IOU
from ciou_plugin.evaluation.convergence import Arrival, delay
from ciou_plugin.evaluation.findings import Findings, Outcome
from ciou_plugin.evaluation.interval import Difference
from ciou_plugin.evaluation.mistakes import ERROR_TYPES
from ciou_plugin.reporting.comparison.wording import IOU_TYPES, leading, paired_by_seed, question
from ciou_plugin.reporting.tables import MARKS, NOT_DEFINED, Table, interval, points, signed

SIZES = {"APs": "Small", "APm": "Medium", "APl": "Large"}
PAPER_COLUMNS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
COLUMNS = ("Difference", "95% interval", "p", "Verdict")
FORMATS = {"score_threshold": ".3f", "duplicates": ",.1f", "count_error": ".2f"}  # other figures are in percent


def _mean(values: Sequence[float], figure: str = "AP") -> str:
    if not values:
        return NOT_DEFINED
    mean = statistics.mean(values)
    return format(mean, FORMATS[figure]) if figure in FORMATS else points(mean)


def _spread(values: list[float], found: Difference | None) -> str:
    mark = MARKS.get(found.verdict, "") if found else ""
    return _mean(values) + mark + (f" ± {points(statistics.stdev(values))}" if len(values) > 1 else "")


def scores_tables(
    findings: Findings, iou_type: IouType, columns: Sequence[str] = PAPER_COLUMNS, measure: str = "AP"
) -> Iterator[Table]:
    """One for each NMS. Each row is set against its first baseline, where all the columns have verdicts."""
    spread = f", mean ± standard deviation of {findings.seeds} seeds" if findings.seeds > 1 else ""
    judged = findings.outcomes if set(columns) <= findings.sample.units.keys() else []
    outcomes = {each.candidate: each for each in reversed(judged) if each.topic != "Loss and NMS"}
    for nms in dict.fromkeys(setup.nms for setup in findings.setups):
        rows, baselines = [], []
        for setup in (setup for setup in findings.setups if setup.nms == nms):
            found = {}
            if outcome := outcomes.get(setup):
                found, baseline = outcome.differences[iou_type], outcome.baseline
                baselines.append(baseline.model if baseline.nms == nms else f"the same row with {baseline.nms}")
            figures = [_spread(setup.over_seeds(iou_type, each), found.get(each)) for each in columns]
            if columns is PAPER_COLUMNS:
                figures.append(f"{signed(ap.mean)} ({interval(ap)})" if (ap := found.get("AP")) else "")
            rows.append([setup.model + (f" ({setup.diverged} diverged)" if setup.diverged else ""), *figures])
        title = f"{IOU_TYPES[iou_type]} {measure}" + (f" with {nms}" if nms else "") + spread
        header = ["Model", *columns, *["ΔAP (95% interval)"] * (columns is PAPER_COLUMNS)]
        note = f"↑ and ↓ mark a clear difference (p < 0.05) from {' or '.join(dict.fromkeys(baselines))}."
        yield Table(title, header, rows, note if baselines else "")


def other_scores_tables(findings: Findings, iou_type: IouType) -> Iterator[Table]:
    yield from scores_tables(findings, iou_type, AP_AT_EACH_IOU, "AP at each IoU")
    yield from scores_tables(findings, iou_type, [name for name in findings.sample.figures if "AR" in name], "AR")


def training_tables(findings: Findings) -> list[Table]:
    """One table, or none if the runs kept no record of their steps."""
    rows = []
    for setup in findings.setups:
        if losses := [step["loss"] for run in setup.runs for step in run.steps[len(run.steps) * 9 // 10 :]]:
            seconds = statistics.median(step["seconds"] for run in setup.runs for step in run.steps)
            rows.append([setup.model, f"{statistics.mean(losses):.4f}", f"{1000 * seconds:,.1f}"])
    note = (
        "The loss is the sum of all terms, over the last tenth of training. Box losses have different scales, so a "
        "lower one is no better. The time is the median, with data loading, beside whatever else was running."
    )
    return [Table("Training", ["Model", "Final loss", "Step (ms)"], rows, note)] if rows else []


def _cells(outcome: Outcome, found: Difference | None) -> list[str]:
    if found is None:
        return [NOT_DEFINED] * 3 + ["no verdict" if outcome.withheld else "too few images"]
    return [signed(found.mean), interval(found), "<0.001" if found.p < 0.001 else f"{found.p:.3f}", found.verdict]


def differences_table(findings: Findings, iou_type: IouType, metric: str = "AP") -> Table:
    rows = [[question(each), *_cells(each, each.differences[iou_type][metric])] for each in findings.outcomes]
    return Table(f"{IOU_TYPES[iou_type]} differences in {metric}", ["Comparison", *COLUMNS], rows)


def seeds_table(findings: Findings, iou_type: IouType) -> Table:
    setups, paired = findings.setups, paired_by_seed(findings)
    columns = [setup.over_seeds(iou_type, "AP") for setup in setups]
    rows = [
        [f"Seed {run.seed}" if paired else f"Run {at + 1}", *(points(column[at]) for column in columns)]
        for at, run in enumerate(setups[0].runs)
    ]
    return Table(f"{IOU_TYPES[iou_type]} AP of each run", ["", *(setup.name for setup in setups)], rows)


def _iterations(arrival: Arrival | None, sign: str = "") -> list[str]:
    if arrival is None:
        return ["", ""]
    if arrival.mean is None:
        return ["not reached", f"in {arrival.per_seed.count(None)} of {len(arrival.per_seed)} runs"]
    ends = [end if sign else max(end, 0) for end in arrival.interval or ()]
    mean, *bounds = (f"{round(value):{sign},}".replace("-", "−") for value in (arrival.mean, *ends))
    return [f"≤ {mean}" if arrival.at_most else mean, " to ".join(bounds)]


def convergence_tables(findings: Findings, iou_type: IouType) -> Iterator[Table]:
    first = findings.setups[0]
    for share, target, arrivals in findings.arrivals(iou_type):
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
        yield Table(title, ["Model", "Iterations", "95% interval", "Difference", "95% interval"], rows, note)


def _means_of_finished(findings: Findings, iou_type: IouType, figures: Iterable[str]) -> list[list[str]]:
    """A row for each setup, with the mean of each figure over the runs that did not diverge."""
    return [
        [setup.name, *(_mean(setup.over_seeds(iou_type, each, finished=True), each) for each in figures)]
        for setup in findings.setups
    ]


def errors_table(findings: Findings, iou_type: IouType) -> Table:
    rows = _means_of_finished(findings, iou_type, ERROR_TYPES)
    note = "TIDE's error types: the AP50 that a row would gain if each were fixed, as the mean of its finished runs."
    if any(NOT_DEFINED in row[1:] for row in rows):
        note += " A row has none if it has no detections, or too many in each image to set against every object."
    return Table(f"{IOU_TYPES[iou_type]} AP50 lost to each error", ["Model", *ERROR_TYPES.values()], rows, note)


def operating_table(findings: Findings, iou_type: IouType) -> Table:
    header = ["Model", "Score", "Precision", "Recall", "F1", "Duplicates", "Count error"]
    rows = _means_of_finished(findings, iou_type, vars(findings.sample.scores.operating_point))
    given = findings.comparison.scoring.score_threshold
    note = (
        f"Each run is cut at {'the score of its best F1' if given is None else f'the score {given}'}, and judged at "
        "IoU 0.5. The count error is the mean for an image. The figures are means of the finished runs."
    )
    return Table(f"{IOU_TYPES[iou_type]} operating point", header, rows, note)


def breakdown(findings: Findings, outcome: Outcome, iou_type: IouType) -> dict[str, dict[str, Difference | None]]:
    """Differences in AP, by "size" and by "class"."""
    found = outcome.differences[iou_type]
    by_class = {name: found[label] for label, name in enumerate(findings.dataset.classes)}
    return {"size": {size: found[metric] for metric, size in SIZES.items()}, "class": by_class}


def breakdown_tables(findings: Findings, outcome: Outcome, iou_type: IouType) -> Iterator[Table]:
    for by, found in breakdown(findings, outcome, iou_type).items():
        rows = [[name, *_cells(outcome, each)] for name, each in found.items()]
        yield Table(f"{IOU_TYPES[iou_type]} AP by {by}: {question(outcome)}", [by.capitalize(), *COLUMNS], rows)


def leading_differences(named: dict[str, Findings]) -> Iterator[tuple[str, Outcome, IouType, Difference | None]]:
    """The differences in AP of which the verdicts of several comparisons speak, each after its label."""
    for name, findings in named.items():
        for outcome in leading(findings):
            for iou_type, found in outcome.differences.items():
                label = f"{name}: " * bool(name) + question(outcome) + ", masks" * (iou_type == "segm")
                yield label, outcome, iou_type, found["AP"]


def overview_table(named: dict[str, Findings]) -> Table:
    rows = []
    for label, outcome, iou_type, found in leading_differences(named):
        aps = outcome.candidate.over_seeds(iou_type, "AP")
        rows.append([label, str(len(aps)), _mean(aps), *_cells(outcome, found)])
    return Table("Differences in AP", ["Comparison", "Seeds", "AP", *COLUMNS], rows)
