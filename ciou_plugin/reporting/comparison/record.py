"""What a comparison found, as JSON: unrounded fractions, for programs."""

import statistics
from typing import Any

from ciou_plugin.evaluation.bootstrap import AP_AT_EACH_IOU
from ciou_plugin.evaluation.findings import Findings, Outcome, ScoredRun, ScoredSetup
from ciou_plugin.reporting.comparison import wording


def _run(run: ScoredRun) -> dict[str, Any]:
    return {
        "seed": run.seed,
        "results": run.results,
        "diverged": run.diverged,
        **{key: each.scores.summary for key, each in run.scored.items()},
        "steps": run.steps,
        "images_without_detections": run.first.scores.images_without_detections,
        "operating_point": {key: vars(each.scores.operating_point) for key, each in run.scored.items()},
        "error_types": {key: each.error_types for key, each in run.scored.items()},
    }


def _setup(setup: ScoredSetup) -> dict[str, Any]:
    found: dict[str, Any] = {"name": setup.name, "model": setup.model, "nms": setup.nms, "diverged": setup.diverged}
    found["runs"] = list(map(_run, setup.runs))
    for iou_type, scored in setup.runs[0].scored.items():
        values = {name: setup.over_seeds(iou_type, name) for name in (*AP_AT_EACH_IOU, *scored.scores.summary)}
        found[iou_type] = {name: statistics.mean(each) if each else None for name, each in values.items()}
    return found


def _outcome(outcome: Outcome, classes: tuple[str, ...]) -> dict[str, Any]:
    found: dict[str, Any] = {"topic": outcome.topic, "baseline": outcome.baseline.name}
    found |= {"candidate": outcome.candidate.name, "withheld": outcome.withheld}
    for iou_type, differences in outcome.differences.items():
        metrics = {metric: each and vars(each) for metric, each in differences.items()}
        by_class = {name: metrics.pop(label) for label, name in enumerate(classes)}
        found[iou_type] = {"metrics": metrics, "classes": by_class}
    return found


def as_json(findings: Findings) -> dict[str, Any]:
    comparison = findings.comparison
    convergence: dict[str, list] = {iou_type: [] for iou_type in comparison.iou_types}
    for iou_type in comparison.iou_types:
        for share, target, arrivals in findings.arrivals(iou_type):
            iterations = {setup.model: vars(each) for setup, each in arrivals.items()}
            convergence[iou_type].append({"share": share, "AP": target, "iterations": iterations})
    return {
        "format": 1,
        "title": comparison.title,
        "verdict": [wording.verdict(findings, outcome) for outcome in wording.leading(findings)],
        "warnings": wording.warnings(findings),
        "interval_covers": ["seeds", "images"] if findings.seeds > 1 else ["images"],
        "holm_comparisons": wording.corrected_for(findings),
        "seeds": findings.seeds,
        "precision": comparison.precision,
        "images": len(findings.dataset.groups),
        "groups": findings.dataset.group_count,
        "max_dets": findings.sample.scores.max_dets,
        "arms": list(map(_setup, findings.setups)),
        "differences": [_outcome(each, findings.dataset.classes) for each in findings.outcomes],
        "convergence": convergence,
        "facts": comparison.facts,
    }
