"""What a comparison found, as JSON: unrounded fractions, for programs."""

import statistics
from dataclasses import asdict
from typing import Any

from ciou_plugin.evaluation.comparison import Setup
from ciou_plugin.evaluation.findings import Differences, Findings
from ciou_plugin.reporting.comparison import wording


def _setup(findings: Findings, setup: Setup) -> dict[str, Any]:
    found: dict[str, Any] = {"name": setup.name, "model": setup.model, "nms": setup.nms, "diverged": setup.diverged}
    found["runs"] = [{"seed": run.seed, "results": run.results, "diverged": run.diverged} for run in setup.runs]
    for iou_type, scored in findings.scored[setup].items():
        values = {name: findings.over_seeds(setup, iou_type, name) for name in scored[0].summary}
        found[iou_type] = {name: statistics.mean(each) if each else None for name, each in values.items()}
        for run, each in zip(found["runs"], scored, strict=True):
            run[iou_type], run["steps"] = each.scores.summary, each.steps
            run["images_without_detections"] = each.scores.images_without_detections
            run.setdefault("operating_point", {})[iou_type] = asdict(each.scores.operating_point)
            run.setdefault("error_types", {})[iou_type] = each.error_types
    return found


def _differences(found: Differences, classes: tuple[str, ...]) -> dict[str, Any]:
    metrics = {metric: each and asdict(each) for metric, each in found.items()}
    return {"metrics": metrics, "classes": {name: metrics.pop(label) for label, name in enumerate(classes)}}


def as_json(findings: Findings) -> dict[str, Any]:
    comparison = findings.comparison
    differences = [
        {
            "topic": contrast.topic,
            "baseline": findings.sides(contrast)[0].name,
            "candidate": findings.sides(contrast)[1].name,
            "withheld": findings.withheld.get(contrast),
            **{key: _differences(each, findings.dataset.classes) for key, each in found.items()},
        }
        for contrast, found in findings.differences.items()
    ]
    convergence = {
        iou_type: [
            {
                "share": share,
                "AP": target,
                "iterations": {setup.model: asdict(each) for setup, each in arrivals.items()},
            }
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
        "max_dets": findings.sample.scores.max_dets,
        "arms": [_setup(findings, setup) for setup in comparison.setups],
        "differences": differences,
        "convergence": convergence,
        "facts": comparison.facts,
    }


def overview(named: dict[str, Findings]) -> dict[str, Any]:
    return {"format": 1, "comparisons": {name: as_json(findings) for name, findings in named.items()}}
