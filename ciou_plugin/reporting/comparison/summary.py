"""What a comparison found, in tables."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.convergence import Arrival, delay
from ciou_plugin.evaluation.error_types import ERROR_TYPES
from ciou_plugin.evaluation.findings import Findings
from ciou_plugin.evaluation.interval import Difference
from ciou_plugin.reporting.comparison.wording import IOU_TYPES, paired_by_seed, question
from ciou_plugin.reporting.tables import DIFFERENCE_COLUMNS, NOT_DEFINED, Table, difference_cells, points

SIZES = {"APs": "Small", "APm": "Medium", "APl": "Large"}
PAPER_COLUMNS = ("AP", "AP50", "AP75", "APs", "APm", "APl")


def _mean(values: Sequence[float | None], write: Callable[[float], str] = points) -> str:
    known = [value for value in values if value is not None]
    return write(statistics.mean(known)) if known else NOT_DEFINED


def _mean_and_deviation(values: list[float]) -> str:
    return _mean(values) + (f" ± {points(statistics.stdev(values))}" if len(values) > 1 else "")


def _figures(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], note: str = "") -> Table:
    return Table(title, header, rows, "l" + "r" * (len(header) - 1), note=note)


def scores_tables(findings: Findings, iou_type: IouType, columns: Sequence[str] = PAPER_COLUMNS) -> list[Table]:
    """One for each NMS, with the best of each column in bold."""
    spread = f", mean ± standard deviation of {findings.seeds} seeds" if findings.seeds > 1 else ""
    measures = " and ".join(dict.fromkeys(column[:2] for column in columns))
    tables = []
    for nms in dict.fromkeys(arm.nms for arm in findings.comparison.arms):
        arms = [arm for arm in findings.comparison.arms if arm.nms == nms]
        values = [[findings.over_seeds(arm, iou_type, metric) for metric in columns] for arm in arms]
        names = [arm.model + (f" ({arm.diverged} diverged)" if arm.diverged else "") for arm in arms]
        rows = [[name, *map(_mean_and_deviation, row)] for name, row in zip(names, values, strict=True)]
        bold = set()
        for column, cells in enumerate(zip(*values, strict=True), start=1):
            means = {row: round(statistics.mean(cell), 4) for row, cell in enumerate(cells) if cell}
            bold |= {(row, column) for row, mean in means.items() if mean == max(means.values()) > 0}
        title = f"{IOU_TYPES[iou_type]} {measures}" + (f" with {nms}" if nms else "")
        align = "l" + "r" * len(columns)
        tables.append(Table(title + spread, ["Model", *columns], rows, align, bold=frozenset(bold)))
    return tables


def recall_tables(findings: Findings, iou_type: IouType) -> list[Table]:
    columns = dict.fromkeys(["AR1", "AR10", "AR100", f"AR{findings.max_dets}", "ARs", "ARm", "ARl"])
    return scores_tables(findings, iou_type, list(columns))


def _cells(findings: Findings, contrast: Contrast, difference: Difference | None) -> list[str]:
    if contrast in findings.withheld:
        return [NOT_DEFINED] * 3 + ["no verdict"]
    *figures, verdict = difference_cells(difference)
    p = NOT_DEFINED if difference is None else "<0.001" if difference.p < 0.001 else f"{difference.p:.3f}"
    return [*figures, p, verdict]


_COLUMNS = (*DIFFERENCE_COLUMNS[:-1], "p", DIFFERENCE_COLUMNS[-1])


def differences_table(findings: Findings, iou_type: IouType, metric: str = "AP") -> Table:
    rows = [
        [question(findings, contrast), *_cells(findings, contrast, found[iou_type].metrics[metric])]
        for contrast, found in findings.differences.items()
    ]
    return Table(f"{IOU_TYPES[iou_type]} differences in {metric}", ["Comparison", *_COLUMNS], rows, "lrrrl")


def seeds_table(findings: Findings, iou_type: IouType) -> Table:
    arms, paired = findings.comparison.arms, paired_by_seed(findings)
    names = [f"Seed {run.seed}" if paired else f"Run {number}" for number, run in enumerate(arms[0].runs, start=1)]
    rows = []
    for arm in arms:
        runs = zip(arm.runs, findings.scored[arm][iou_type], strict=True)
        rows.append(
            [arm.name, *("diverged" if run.diverged else points(each.scores.summary["AP"]) for run, each in runs)]
        )
    return _figures(f"{IOU_TYPES[iou_type]} AP of each run", ["Model", *names], rows)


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
    first, tables = findings.comparison.arms[0], []
    for share, (target, arrivals) in findings.arrivals(iou_type).items():
        delays = {
            arm: delay(arrivals[first], each) for arm, each in arrivals.items() if arm != first and first in arrivals
        }
        rows = [[arm.model, *_iterations(each), *_iterations(delays.get(arm), "+")] for arm, each in arrivals.items()]
        title = (
            f"Iterations to {share:.0%} of {first.model}'s final {IOU_TYPES[iou_type].lower()} AP ({points(target)})"
        )
        note = "Each run is read off the straight line between two validations. "
        note += "The intervals cover the seeds alone, and are not corrected for the number of rows."
        if any(each.at_most for each in arrivals.values()):
            note += " ≤ marks a row with a run that was there by its first validation: validate earlier to see when."
        header = ["Model", "Iterations", "95% interval", "Difference", "95% interval"]
        tables.append(_figures(title, header, rows, note))
    return tables


def errors_table(findings: Findings, iou_type: IouType) -> Table:
    rows = []
    for arm in findings.comparison.arms:
        runs = [run.error_types for run in findings.finished(arm, iou_type) if run.error_types]
        rows.append([arm.name, *(_mean([run[name] for run in runs]) for name in ERROR_TYPES)])
    note = "TIDE's error types: the AP50 that a row would gain if each were fixed, as the mean of its finished runs."
    if any(NOT_DEFINED in row[1:] for row in rows):
        note += " A row has none if it has no detections, or too many in each image to set against every object."
    return _figures(f"{IOU_TYPES[iou_type]} AP50 lost to each error", ["Model", *ERROR_TYPES.values()], rows, note)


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
    for arm in findings.comparison.arms:
        runs = [run.scores.operating_point for run in findings.finished(arm, iou_type)]
        rows.append(
            [arm.name, *(_mean([getattr(run, name) for run in runs], write) for name, write in columns.values())]
        )
    given = findings.comparison.scoring.score_threshold
    note = (
        f"Each run is cut at {'the score of its best F1' if given is None else f'the score {given}'}, and judged at "
        "IoU 0.5. The count error is the mean for an image. The figures are means of the finished runs."
    )
    return _figures(f"{IOU_TYPES[iou_type]} operating point", ["Model", *columns], rows, note)


def breakdown(findings: Findings, contrast: Contrast, iou_type: IouType) -> dict[str, dict[str, Difference | None]]:
    """Differences in AP, by "size" and by "class"."""
    found = findings.differences[contrast][iou_type]
    return {"size": {size: found.metrics[metric] for metric, size in SIZES.items()}, "class": found.classes}


def breakdown_tables(findings: Findings, contrast: Contrast, iou_type: IouType) -> list[Table]:
    return [
        Table(
            f"{IOU_TYPES[iou_type]} AP by {by}: {question(findings, contrast)}",
            [by.capitalize(), *_COLUMNS],
            [[name, *_cells(findings, contrast, difference)] for name, difference in rows.items()],
            "lrrrl",
        )
        for by, rows in breakdown(findings, contrast, iou_type).items()
    ]


def further_tables(findings: Findings, iou_type: IouType) -> list[Table]:
    """All but those of `scores_tables`, for the files beside the page."""
    return [
        *(differences_table(findings, iou_type, metric) for metric in findings.headline_metrics),
        *recall_tables(findings, iou_type),
        seeds_table(findings, iou_type),
        *convergence_tables(findings, iou_type),
        errors_table(findings, iou_type),
        operating_table(findings, iou_type),
        *breakdown_tables(findings, findings.comparison.contrasts[0], iou_type),
    ]
