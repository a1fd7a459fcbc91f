"""What a comparison found, in sentences."""

from __future__ import annotations

import statistics

from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.comparison import Arm, Contrast
from ciou_plugin.evaluation.findings import CORRECTED_TOPICS, Findings
from ciou_plugin.reporting.tables import in_words, points, signed

MOST_SENTENCES = 3
IOU_TYPES: dict[IouType, str] = {"bbox": "Box", "segm": "Mask"}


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


def _verdict(findings: Findings, contrast: Contrast) -> str:
    parts = [
        in_words(found.metrics["AP"], f"{IOU_TYPES[iou_type].lower()} AP")
        for iou_type, found in findings.differences[contrast].items()
    ]
    answer = f"no verdict, as {reason}" if (reason := findings.withheld.get(contrast)) else "; ".join(parts)
    return f"{question(findings, contrast)}: {answer}."


def verdicts(findings: Findings) -> list[str]:
    return [_verdict(findings, contrast) for contrast in leading(findings)]


def headlines(findings: Findings) -> list[str]:
    """The verdicts for a reader who has the table too: many rows against one baseline share a sentence."""
    first, contrasts = findings.comparison.contrasts[0], leading(findings)
    rows = [
        c for c in contrasts if (c.topic, c.baseline) == (first.topic, first.baseline) and c not in findings.withheld
    ]
    if len(rows) <= MOST_SENTENCES:
        return verdicts(findings)
    sentences = []
    for iou_type in findings.comparison.iou_types:
        names: dict[str, list[str]] = {}
        for contrast in rows:
            found, name = findings.differences[contrast][iou_type].metrics["AP"], findings.sides(contrast)[1].model
            entry = f"{name} ({signed(found.mean)})" if found else name
            names.setdefault(found.verdict if found else "too few images", []).append(entry)
        parts = "; ".join(f"{verdict} for {', '.join(each)}" for verdict, each in sorted(names.items()))
        sentences.append(f"{IOU_TYPES[iou_type]} AP against {findings.sides(first)[0].model}: {parts}.")
    return [*sentences, *(_verdict(findings, contrast) for contrast in contrasts if contrast not in rows)]


def _divergence(findings: Findings, arm: Arm) -> str:
    seeds = ", ".join(str(run.seed) for run in arm.runs if run.diverged)
    rest = [run.scores.summary["AP"] or 0.0 for run in findings.finished(arm, findings.comparison.iou_types[0])]
    return (
        f"{arm.model} diverged in {arm.diverged} of {len(arm.runs)} runs (seed {seeds}). Such a run counts as AP 0"
        + (f"; without it, the mean AP is {points(statistics.mean(rest))}." if rest else ".")
    )


def warnings(findings: Findings) -> list[str]:
    """What a reader must know before the verdicts are believed."""
    diverged = {arm.model: arm for arm in reversed(findings.comparison.arms) if arm.diverged}
    sentences = [_divergence(findings, arm) for arm in reversed(diverged.values())]
    for arm, scored in findings.scored.items():
        runs = zip(arm.runs, next(iter(scored.values())), strict=True)
        if empty := max((each.scores.images_without_detections for run, each in runs if run.foreign), default=0):
            sentences.append(
                f"{arm.name} has no detection on up to {empty:,} of {len(findings.dataset.groups):,} images."
            )
    return [*sentences, *findings.comparison.remarks]


def corrected_for(findings: Findings) -> int:
    """How many comparisons share one chance of a false verdict."""
    return sum(c.topic in CORRECTED_TOPICS and c not in findings.withheld for c in findings.comparison.contrasts)


def method(findings: Findings) -> str:
    """What the intervals cover, how the verdicts are corrected, and the cap."""
    count, groups = len(findings.dataset.groups), findings.dataset.group_count
    images = f"{count:,} images" + (f", which are drawn by group and form {groups:,}" if groups < count else "")
    arms = findings.comparison.arms
    if findings.seeds == 1:
        text = (
            f"With one seed, the intervals cover only the choice of the {images}. They leave out the variation "
            "between training runs, which is often larger: use three seeds or more to judge a loss."
        )
    else:
        runs = "paired seeds" if paired_by_seed(findings) else "runs of each, paired in order,"
        text = f"The intervals cover the variation between {findings.seeds} {runs} and the choice of the {images}."
    if (family := corrected_for(findings)) > 1:
        text += (
            f" The verdicts and p-values of the {family} comparisons between rows are corrected for their number "
            "(Holm), so the chance that any is false is 5% for each metric. The intervals are not corrected."
        )
    return f"{text} {next(iter(findings.scored[arms[0]].values()))[0].scores.rules}"


def paired_by_seed(findings: Findings) -> bool:
    seeds = {tuple(run.seed for run in arm.runs) for arm in findings.comparison.arms}
    return len(seeds) == 1 and None not in seeds.pop()
