"""What a comparison found, in sentences."""

import math
import statistics

from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.findings import ROW_TOPICS, Findings, Outcome
from ciou_plugin.evaluation.interval import Difference, seeds_for
from ciou_plugin.evaluation.metrics import rules_in_words
from ciou_plugin.reporting.tables import OURS, in_words, points

USUAL_PRECISION = 0.005  # papers claim gains of about half a point
NARROW = 0.01  # an interval with this half-width rules out something worth saying
IOU_TYPES: dict[IouType, str] = {"bbox": "Box", "segm": "Mask"}


def question(outcome: Outcome) -> str:
    baseline, candidate = outcome.baseline, outcome.candidate
    if outcome.topic == "NMS":
        return f"{candidate.nms} against {baseline.nms}, on {candidate.model}"
    if outcome.topic == "Loss and NMS":
        return f"{candidate.model} with {candidate.nms} against {baseline.model} with {baseline.nms}"
    return f"{candidate.model} against {baseline.model}"


def between_rows(findings: Findings) -> list[Outcome]:
    return [outcome for outcome in findings.outcomes if outcome.topic in ROW_TOPICS]


def leading(findings: Findings) -> list[Outcome]:
    """Those that the verdicts speak of: each row's, our NMS on the baseline, and both if there is one row."""
    rows = between_rows(findings)
    others = [each for each in findings.outcomes if each not in rows and each.baseline is findings.setups[0]]
    return rows + [each for each in others if each.topic == "NMS" or len(rows) == 1]


def _width(found: Difference, precision: float | None) -> str:
    """What sets the interval's width, and what would narrow it."""
    goal = precision or USUAL_PRECISION
    if found.seed_variance is None:
        return "One seed cannot tell what sets the width."
    cause, aim = "Images" if found.image_margin**2 > found.margin**2 / 2 else "Seeds", f"±{100 * goal:g}"
    if found.margin <= goal:
        return f"{cause} set the width, which is within {aim}."
    if found.image_margin >= goal:
        limit = points(found.image_margin)
        return f"{cause} set the width, and these images can never give {aim}: they alone leave ±{limit}."
    seeds = max(seeds_for(found, goal, precision is not None), len(found.per_seed) + 1)
    return f"{cause} set the width: about {seeds:,} seeds would give {aim}."


def verdict(findings: Findings, outcome: Outcome) -> str:
    if outcome.withheld:
        return f"{question(outcome)}: no verdict, as {outcome.withheld}."
    aps = {f"{IOU_TYPES[key].lower()} AP": each["AP"] for key, each in outcome.differences.items()}
    sentences = [f"{question(outcome)}: {'; '.join(map(in_words, aps.values(), aps))}."]
    if outcome.topic in ROW_TOPICS and (known := {name: each for name, each in aps.items() if each}):
        for name, each in known.items():
            if findings.seeds > 1 and each.low < 0 < each.high and each.margin <= NARROW:
                gain, drop = (math.ceil(1000 * end) / 10 for end in (each.high, -each.low))
                sentences.append(f"Any gain in {name} is below {gain}, and any drop below {drop}.")
        sentences.append(_width(max(known.values(), key=lambda each: each.margin), findings.comparison.precision))
    return " ".join(sentences)


def warnings(findings: Findings) -> list[str]:
    """What a reader must know before the verdicts are believed."""
    sentences = []
    for setup in findings.setups:
        if setup.diverged and setup.nms != OURS:
            seeds = ", ".join(str(run.seed) for run in setup.runs if run.diverged)
            rest = setup.over_seeds(findings.comparison.iou_types[0], "AP", finished=True)
            without = f"; without it, the mean AP is {points(statistics.mean(rest))}" if rest else ""
            count = f"{setup.diverged} of {len(setup.runs)} runs (seed {seeds})"
            sentences.append(f"{setup.model} diverged in {count}. Such a run counts as AP 0{without}.")
    for setup in findings.setups:
        if empty := max(run.first.scores.images_without_detections if run.foreign else 0 for run in setup.runs):
            images = len(findings.dataset.groups)
            sentences.append(f"{setup.name} has no detection on up to {empty:,} of {images:,} images.")
    return [*sentences, *findings.comparison.remarks]


def corrected_for(findings: Findings) -> int:
    """How many comparisons share one chance of a false verdict."""
    return sum(not outcome.withheld for outcome in between_rows(findings))


def method(findings: Findings) -> str:
    """What the intervals cover, how the verdicts are corrected, and the cap."""
    count, groups = len(findings.dataset.groups), findings.dataset.group_count
    images = f"{count:,} images" + (f", which are drawn by group and form {groups:,}" if groups < count else "")
    if findings.seeds == 1:
        text = (
            f"With one seed, the intervals cover only the choice of the {images}. They leave out the variation "
            "between training runs, which is often larger: use three seeds or more to judge a loss."
        )
    else:
        runs = "paired seeds" if paired_by_seed(findings) else "runs of each, paired in order,"
        text = f"The intervals cover the variation between {findings.seeds} {runs} and the choice of the {images}."
    if findings.comparison.precision:
        text += " Seeds were added until the intervals were narrow, and the intervals allow for that."
    if (family := corrected_for(findings)) > 1:
        text += (
            f" The verdicts and p-values of the {family} comparisons between rows are corrected for their number "
            "(Holm), so the chance that any is false is 5% for each metric. The intervals are not corrected."
        )
    return f"{text} {rules_in_words(findings.dataset.max_dets, findings.sample.scores.lvis)}"


def paired_by_seed(findings: Findings) -> bool:
    seeds = {tuple(run.seed for run in setup.runs) for setup in findings.setups}
    return len(seeds) == 1 and None not in seeds.pop()
