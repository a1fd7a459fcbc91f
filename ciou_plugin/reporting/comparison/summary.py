"""What a comparison found, in words, in tables and as JSON."""

from __future__ import annotations

import statistics
from dataclasses import asdict
from typing import Any

from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.comparison import Contrast
from ciou_plugin.evaluation.findings import HEADLINE_METRICS, Findings
from ciou_plugin.evaluation.interval import Difference
from ciou_plugin.reporting.tables import DIFFERENCE_COLUMNS, NOT_DEFINED, Table, difference_cells, in_words, points

KINDS: dict[IouType, str] = {"bbox": "Box", "segm": "Mask"}
SIZES = {"APs": "Small", "APm": "Medium", "APl": "Large"}
SCORE_COLUMNS = ("AP", "AP50", "AP75", "AR1", "AR10", "AR100")


def question(findings: Findings, contrast: Contrast) -> str:
    baseline, candidate = findings.sides(contrast)
    if contrast.topic == "Loss":
        return f"{candidate.model} against {baseline.model}"
    if contrast.topic == "NMS":
        return f"{candidate.nms} against {baseline.nms}, on {candidate.model}"
    if contrast.topic == "Loss and NMS":
        return f"{candidate.model} with {candidate.nms} against {baseline.model} with {baseline.nms}"
    return f"{candidate.name} against {baseline.name}"


def leading(findings: Findings) -> list[Contrast]:
    """The contrasts that the verdict speaks of: all but the NMS's effect on models other than the headline's."""
    first = findings.comparison.contrasts[0]
    return [c for c in findings.comparison.contrasts if c.topic != "NMS" or c.baseline == first.candidate]


def verdicts(findings: Findings) -> list[str]:
    sentences = []
    for contrast in leading(findings):
        parts = [
            in_words(found.metrics["AP"], f"{KINDS[kind].lower()} AP")
            for kind, found in findings.differences[contrast].items()
        ]
        sentences.append(f"{question(findings, contrast)}: {'; '.join(parts)}.")
    return sentences


def coverage(findings: Findings) -> str:
    images = f"{len(findings.dataset.images):,} images"
    if findings.seeds == 1:
        return (
            f"With one seed, the intervals cover only the choice of the {images}. They leave out the variation "
            "between training runs, which is often larger: use three seeds or more to judge a loss."
        )
    return f"The intervals cover the variation between {findings.seeds} paired seeds and the choice of the {images}."


def _mean_and_deviation(values: list[float]) -> str:
    if len(values) < 2:
        return points(values[0]) if values else NOT_DEFINED
    return f"{points(statistics.mean(values))} ± {points(statistics.stdev(values))}"


def scores_table(findings: Findings, kind: IouType, columns: tuple[str, ...] = SCORE_COLUMNS) -> Table:
    rows = [
        [arm.name, *(_mean_and_deviation(findings.over_seeds(arm, kind, metric)) for metric in columns)]
        for arm in findings.comparison.arms
    ]
    spread = f", mean ± standard deviation of {findings.seeds} seeds" if findings.seeds > 1 else ""
    return Table(f"{KINDS[kind]} AP and AR{spread}", ["Model", *columns], rows, "l" + "r" * len(columns))


def differences_table(findings: Findings, kind: IouType) -> Table:
    rows = [
        [question(findings, contrast) if metric == "AP" else "", metric, *difference_cells(found[kind].metrics[metric])]
        for contrast, found in findings.differences.items()
        for metric in HEADLINE_METRICS
    ]
    return Table(
        f"{KINDS[kind]} differences", ["Comparison", "Metric", *DIFFERENCE_COLUMNS], rows, "llrrl", grouped=True
    )


def seeds_table(findings: Findings, kind: IouType) -> Table:
    arms = findings.comparison.arms
    paired = len({tuple(run.seed for run in arm.runs) for arm in arms}) == 1 and arms[0].runs[0].seed is not None
    names = [f"Seed {run.seed}" if paired else f"Run {number}" for number, run in enumerate(arms[0].runs, start=1)]
    rows = [[arm.name, *(points(run.summary["AP"]) for run in findings.scored[arm][kind])] for arm in arms]
    return Table(f"{KINDS[kind]} AP of each run", ["Model", *names], rows, "l" + "r" * len(names))


def breakdown(findings: Findings, contrast: Contrast, kind: IouType) -> dict[str, dict[str, Difference | None]]:
    """Differences in AP, by "size" and by "class"."""
    found = findings.differences[contrast][kind]
    return {"size": {size: found.metrics[metric] for metric, size in SIZES.items()}, "class": found.classes}


def breakdown_tables(findings: Findings, contrast: Contrast, kind: IouType) -> list[Table]:
    return [
        Table(
            f"{KINDS[kind]} AP by {by}: {question(findings, contrast)}",
            [by.capitalize(), *DIFFERENCE_COLUMNS],
            [[name, *difference_cells(difference)] for name, difference in rows.items()],
            "lrrl",
        )
        for by, rows in breakdown(findings, contrast, kind).items()
    ]


def as_json(findings: Findings) -> dict[str, Any]:
    comparison = findings.comparison
    arms = []
    for arm, scored in findings.scored.items():
        means: dict[str, Any] = {}
        for kind, runs in scored.items():
            values = {metric: findings.over_seeds(arm, kind, metric) for metric in runs[0].summary}
            means[kind] = {metric: statistics.mean(each) if each else None for metric, each in values.items()}
        each_run = [
            {"seed": run.seed, "results": run.results, **{kind: scored[kind][index].summary for kind in scored}}
            for index, run in enumerate(arm.runs)
        ]
        arms.append({"name": arm.name, "model": arm.model, "nms": arm.nms, **means, "runs": each_run})
    differences = [
        {
            "topic": contrast.topic,
            "baseline": findings.sides(contrast)[0].name,
            "candidate": findings.sides(contrast)[1].name,
            **{kind: asdict(each) for kind, each in found.items()},
        }
        for contrast, found in findings.differences.items()
    ]
    return {
        "format": 1,
        "title": comparison.title,
        "verdict": verdicts(findings),
        "interval_covers": ["seeds", "images"] if findings.seeds > 1 else ["images"],
        "seeds": findings.seeds,
        "images": len(findings.dataset.images),
        "arms": arms,
        "differences": differences,
        "facts": comparison.facts,
    }
