"""What a comparison found, as JSON: unrounded fractions, for programs."""

from __future__ import annotations

import statistics
from dataclasses import asdict
from typing import Any

from ciou_plugin.evaluation.bootstrap import AP_AT_EACH_IOU
from ciou_plugin.evaluation.comparison import Arm
from ciou_plugin.evaluation.findings import Findings, Scored
from ciou_plugin.reporting.comparison import wording


def _arm(findings: Findings, arm: Arm) -> dict[str, Any]:
    scored = findings.scored[arm]
    means: dict[str, Any] = {}
    for iou_type, runs in scored.items():
        values = {name: findings.over_seeds(arm, iou_type, name) for name in (*runs[0].scores.summary, *AP_AT_EACH_IOU)}
        means[iou_type] = {name: statistics.mean(each) if each else None for name, each in values.items()}
    each_run = []
    for index, run in enumerate(arm.runs):
        own: dict[str, Scored] = {iou_type: runs[index] for iou_type, runs in scored.items()}
        each_run.append(
            {
                "seed": run.seed,
                "results": run.results,
                "diverged": run.diverged,
                **{iou_type: each.scores.summary for iou_type, each in own.items()},
                "operating_point": {iou_type: asdict(each.scores.operating_point) for iou_type, each in own.items()},
                "error_types": {iou_type: each.error_types for iou_type, each in own.items()},
                "images_without_detections": next(iter(own.values())).scores.images_without_detections,
                "steps": next(iter(own.values())).steps,
            }
        )
    return {"name": arm.name, "model": arm.model, "nms": arm.nms, **means, "diverged": arm.diverged, "runs": each_run}


def as_json(findings: Findings) -> dict[str, Any]:
    comparison = findings.comparison
    differences = [
        {
            "topic": contrast.topic,
            "baseline": findings.sides(contrast)[0].name,
            "candidate": findings.sides(contrast)[1].name,
            "withheld": findings.withheld.get(contrast),
            **{iou_type: asdict(each) for iou_type, each in found.items()},
        }
        for contrast, found in findings.differences.items()
    ]
    convergence = {
        iou_type: [
            {"share": share, "AP": target, "iterations": {arm.model: asdict(each) for arm, each in arrivals.items()}}
            for share, (target, arrivals) in findings.arrivals(iou_type).items()
        ]
        for iou_type in comparison.iou_types
    }
    return {
        "format": 1,
        "title": comparison.title,
        "verdict": wording.verdicts(findings),
        "warnings": wording.warnings(findings),
        "interval_covers": ["seeds", "images"] if findings.seeds > 1 else ["images"],
        "holm_comparisons": wording.corrected_for(findings),
        "seeds": findings.seeds,
        "precision": comparison.precision,
        "images": len(findings.dataset.groups),
        "groups": findings.dataset.group_count,
        "max_dets": findings.max_dets,
        "arms": [_arm(findings, arm) for arm in comparison.arms],
        "differences": differences,
        "convergence": convergence,
        "facts": comparison.facts,
    }


def overview(named: dict[str, Findings]) -> dict[str, Any]:
    return {"format": 1, "comparisons": {name: as_json(findings) for name, findings in named.items()}}
