"""From a comparison's results files to its figures: each arm's scores and each contrast's differences."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation import bootstrap
from ciou_plugin.evaluation.bootstrap import AP_AT_EACH_IOU, class_scores, mean_of_classes, units
from ciou_plugin.evaluation.comparison import Arm, Comparison, Contrast, Run, Scoring
from ciou_plugin.evaluation.convergence import SHARES, Arrival, Curve, arrival
from ciou_plugin.evaluation.error_types import error_types
from ciou_plugin.evaluation.interval import Difference, difference, holm
from ciou_plugin.evaluation.matches import ALL, detection_cap, match
from ciou_plugin.evaluation.metrics import SIZES, Scores, evaluate
from ciou_plugin.evaluation.operating_point import Mistakes, mistakes
from ciou_plugin.evaluation.results import Results, no_results, read_results
from ciou_plugin.files import read_stored
from ciou_plugin.progress import track

ROW_TOPICS = ("Loss", "Results")  # in which rows are set against a baseline, with all else equal


@dataclass(frozen=True)
class Scored:
    """One run's boxes or masks, scored on the data set and on each resample of it."""

    scores: Scores
    resampled: dict[str, np.ndarray]  # metric -> its value on each resample
    class_ap: np.ndarray  # resamples x classes
    units: dict[str, int]  # metric -> how many images, or groups of them, hold an object that it counts
    class_units: list[int]
    curves: np.ndarray  # IoU thresholds x recall levels
    mistakes: Mistakes
    error_types: dict[str, float] | None
    detections: np.ndarray  # how many each image has
    history: Curve  # the AP at each validation
    steps: list[dict[str, Any]]  # the training loss and the seconds of a step, up to each "iteration"


@dataclass(frozen=True)
class Differences:
    """What one contrast shows, for boxes or for masks. None where it cannot be judged."""

    metrics: dict[str, Difference | None]
    classes: dict[str, Difference | None]  # in AP


@dataclass(frozen=True)
class Findings:
    comparison: Comparison
    folder: Path
    dataset: Dataset
    scored: dict[Arm, dict[IouType, list[Scored]]]  # a list has one for each seed
    differences: dict[Contrast, dict[IouType, Differences]]
    withheld: dict[Contrast, str]  # why these have no verdict

    @property
    def seeds(self) -> int:
        return len(self.comparison.arms[0].runs)

    @property
    def max_dets(self) -> int:
        return self.comparison.scoring.max_dets or detection_cap(self.dataset)

    @property
    def headline_metrics(self) -> tuple[str, ...]:
        return "AP", "AP75", f"AR{self.max_dets}"

    def sides(self, contrast: Contrast) -> tuple[Arm, Arm]:
        """The baseline and the candidate."""
        return self.comparison.arms[contrast.baseline], self.comparison.arms[contrast.candidate]

    def over_seeds(self, arm: Arm, iou_type: IouType, metric: str) -> list[float]:
        """Empty where the metric is undefined. A run that diverged counts as 0."""
        runs = self.scored[arm][iou_type]
        values = [
            run.scores.summary[metric] if metric in run.scores.summary else run.resampled[metric][0] for run in runs
        ]
        return [float(value) for value in values if value is not None]

    def finished(self, arm: Arm, iou_type: IouType) -> list[Scored]:
        return [each for run, each in zip(arm.runs, self.scored[arm][iou_type], strict=True) if not run.diverged]

    def arrivals(self, iou_type: IouType) -> dict[float, tuple[float, dict[Arm, Arrival]]]:
        """For each share of the first row's final AP: that AP, and how soon each trained row reaches it."""
        finals = [run.scores.summary["AP"] or 0.0 for run in self.finished(self.comparison.arms[0], iou_type)]
        curves = {
            arm: [run.history for run in scored[iou_type]]
            for arm, scored in self.scored.items()
            if any(run.history for run in scored[iou_type])
        }
        if not (curves and any(finals)):
            return {}
        targets = {share: share * statistics.mean(finals) for share in SHARES}
        return {
            share: (target, {arm: arrival(each, target) for arm, each in curves.items()})
            for share, target in targets.items()
        }


class Overview(NamedTuple):
    """Several comparisons by their names, and the folder that holds their common table and plot."""

    folder: Path
    comparisons: dict[str, Findings]


def results_of(run: Run, folder: Path, dataset: Dataset) -> Results:
    return no_results(dataset) if run.diverged else read_results(folder / run.results, dataset, ours=not run.foreign)


def _score(
    dataset: Dataset, results: Results, iou_type: IouType, counts: np.ndarray, how: Scoring, log: dict
) -> Scored:
    matches, *of_sizes = match(dataset, results, iou_type, [ALL, *SIZES.values()], max_dets=how.max_dets)
    by_class = class_scores(matches, counts, AP_AT_EACH_IOU)
    resampled = {metric: mean_of_classes(values) for metric, values in by_class.items()}
    independent = dict.fromkeys(by_class, units(dataset, matches))
    for size, of_size in zip(SIZES, of_sizes, strict=True):
        resampled[f"AP{size}"] = mean_of_classes(class_scores(of_size, counts)["AP"])
        independent[f"AP{size}"] = units(dataset, of_size)
    return Scored(
        scores=evaluate(dataset, results, iou_type, max_dets=how.max_dets, score_threshold=how.score_threshold),
        resampled=resampled,
        class_ap=by_class["AP"],
        units=independent,
        class_units=[units(dataset, matches, label) for label in range(len(dataset.classes))],
        curves=bootstrap.precision_curves(matches),
        mistakes=mistakes(matches),
        error_types=error_types(dataset, results, iou_type, matches.max_dets),
        detections=np.bincount(results.image, minlength=len(dataset.image_ids)),
        history={
            each["iteration"]: each[iou_type]["AP"] or 0.0 for each in log.get("validations", ()) if iou_type in each
        },
        steps=log.get("steps", []),
    )


def _lacks_images(own: np.ndarray, other: np.ndarray) -> bool:
    """Whether a run with these numbers of detections seems not to have seen images that the other one has.

    A score threshold empties some images too, but then it leaves many others with only a detection or two.
    """
    lacking = np.count_nonzero((own == 0) & (other > 0))
    nearly_empty = np.count_nonzero((own > 0) & (own <= 2))
    return lacking > max(min(2 * nearly_empty, len(own) / 5), len(own) / 100, 1)


def _why_withheld(findings: Findings, contrast: Contrast) -> str | None:
    sides = findings.sides(contrast)
    if all(arm.diverged == len(arm.runs) for arm in sides):
        return "every run diverged"
    counts = {arm: [run.detections for run in next(iter(findings.scored[arm].values()))] for arm in sides}
    for arm, other in (sides, sides[::-1]):
        for run, own, others in zip(arm.runs, counts[arm], counts[other], strict=True):
            if run.foreign and not findings.comparison.scoring.whole_split and _lacks_images(own, others):
                return (
                    f"{run.results} has no detection on {np.count_nonzero(own == 0):,} of {len(own):,} images, and "
                    f"its partner on {np.count_nonzero(others == 0):,}. Run both on the same images, or add "
                    "`whole_split` if they were"
                )
    return None


def _differences(findings: Findings, contrast: Contrast, iou_type: IouType) -> Differences:
    arms, classes = findings.sides(contrast), findings.dataset.classes
    if contrast in findings.withheld:
        return Differences(dict.fromkeys(findings.scored[arms[0]][iou_type][0].units), dict.fromkeys(classes))
    # A model that diverged is so under either NMS, and says nothing of them.
    sides = [
        findings.finished(arm, iou_type) if contrast.topic == "NMS" else findings.scored[arm][iou_type] for arm in arms
    ]

    def between(values: Callable[[Scored], np.ndarray], images: int) -> Difference | None:
        before, after = (np.stack([values(run) for run in side]) for side in sides)
        found = difference(before, after, images, sequential=findings.comparison.precision is not None)
        return found and replace(found, low=max(found.low, -1.0), high=min(found.high, 1.0))  # as they are fractions

    first = sides[0][0]
    return Differences(
        {name: between(lambda run: run.resampled[name], images) for name, images in first.units.items()},  # noqa: B023
        {name: between(lambda run: run.class_ap[:, at], first.class_units[at]) for at, name in enumerate(classes)},  # noqa: B023
    )


def _correct(family: Sequence[Differences]) -> None:
    for tables in ([each.metrics for each in family], [each.classes for each in family]):
        for name in tables[0] if tables else ():
            for table, corrected in zip(tables, holm([table[name] for table in tables]), strict=True):
                table[name] = corrected


def _count_divergences(found: Differences, baseline: Arm, candidate: Arm) -> None:
    """The row that diverges more often is never the better one."""
    if baseline.diverged != candidate.diverged:
        barred = "better" if candidate.diverged > baseline.diverged else "worse"
        for table in (found.metrics, found.classes):
            for name, each in table.items():
                if each and each.verdict == barred:
                    table[name] = replace(each, verdict="no clear difference")


def analyse(comparison: Comparison, folder: Path, dataset: Dataset, earlier: Findings | None = None) -> Findings:
    """`earlier` is the same comparison on its first seeds, whose runs are not scored again."""
    counts, iou_types = bootstrap.resample_dataset(dataset), comparison.iou_types
    kept: Any = earlier.scored.values() if earlier else [{each: [] for each in iou_types} for _ in comparison.arms]
    findings = Findings(comparison, folder, dataset, dict(zip(comparison.arms, kept, strict=True)), {}, {})
    runs = [(arm, run) for arm in comparison.arms for run in arm.runs[earlier.seeds if earlier else 0 :]]
    for arm, run in track(runs, len(runs), "Resampling the images"):
        results = results_of(run, folder, dataset)
        log = read_stored(folder / run.history) if run.history and not run.diverged else {}
        for iou_type, scored in findings.scored[arm].items():
            scored.append(_score(dataset, results, iou_type, counts, comparison.scoring, log))

    for contrast in comparison.contrasts:
        if reason := _why_withheld(findings, contrast):
            findings.withheld[contrast] = reason
        findings.differences[contrast] = {each: _differences(findings, contrast, each) for each in iou_types}
    for iou_type in iou_types:
        by_contrast = {contrast: found[iou_type] for contrast, found in findings.differences.items()}
        for topics in (ROW_TOPICS, ["Loss and NMS"]):
            _correct([found for contrast, found in by_contrast.items() if contrast.topic in topics])
        for contrast, found in by_contrast.items():
            _count_divergences(found, *findings.sides(contrast))
    return findings
