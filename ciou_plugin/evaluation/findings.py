"""From a comparison's results files to its figures: each arm's scores and each contrast's differences."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.bootstrap import class_scores, mean_of_classes, precision_curves, resample_dataset, units
from ciou_plugin.evaluation.comparison import Arm, Comparison, Contrast, Run, Scoring
from ciou_plugin.evaluation.convergence import SHARES, Arrival, Curve, arrival
from ciou_plugin.evaluation.error_types import error_types
from ciou_plugin.evaluation.interval import Difference, difference, holm
from ciou_plugin.evaluation.matches import ALL, Mistakes, detection_cap, match, mistakes
from ciou_plugin.evaluation.metrics import SIZES, Scores, evaluate
from ciou_plugin.evaluation.results import Results, no_results, read_results
from ciou_plugin.files import read_stored
from ciou_plugin.progress import Bar

CORRECTED_TOPICS = ("Loss", "Results")  # in which several rows are set against a baseline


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
    history: Curve | None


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
        return [value for run in self.scored[arm][iou_type] if (value := run.scores.summary[metric]) is not None]

    def finished(self, arm: Arm, iou_type: IouType) -> list[Scored]:
        return [each for run, each in zip(arm.runs, self.scored[arm][iou_type], strict=True) if not run.diverged]

    def arrivals(self, iou_type: IouType) -> dict[float, tuple[float, dict[Arm, Arrival]]]:
        """For each share of the first row's final AP: that AP, and how soon each trained row reaches it."""
        finals = [run.scores.summary["AP"] or 0.0 for run in self.finished(self.comparison.arms[0], iou_type)]
        curves = {
            arm: [run.history or {} for run in scored[iou_type]]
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


def results_of(run: Run, folder: Path, dataset: Dataset) -> Results:
    return no_results(dataset) if run.diverged else read_results(folder / run.results, dataset, ours=not run.foreign)


def _history(run: Run, folder: Path, iou_type: IouType) -> Curve | None:
    if run.diverged or not run.history:
        return None
    validations = read_stored(folder / run.history)["validations"]
    return {entry["iteration"]: entry[iou_type]["AP"] or 0.0 for entry in validations if iou_type in entry}


def _score(
    dataset: Dataset, results: Results, iou_type: IouType, counts: np.ndarray, how: Scoring, history: Curve | None
) -> Scored:
    matches, *of_sizes = match(dataset, results, iou_type, [ALL, *SIZES.values()], max_dets=how.max_dets)
    by_class = class_scores(matches, counts)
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
        curves=precision_curves(matches),
        mistakes=mistakes(matches),
        error_types=error_types(dataset, results, iou_type, matches.max_dets),
        detections=np.bincount(results.image, minlength=len(dataset.image_ids)),
        history=history,
    )


def _difference(baseline: np.ndarray, candidate: np.ndarray, images: int) -> Difference | None:
    """Of two fractions, which cannot differ by more than 1."""
    found = difference(baseline, candidate, images)
    return found and replace(found, low=max(found.low, -1.0), high=min(found.high, 1.0))


def _contrast(baseline: Sequence[Scored], candidate: Sequence[Scored], classes: Sequence[str]) -> Differences:
    sides = (baseline, candidate)
    metrics = {}
    for metric, images in baseline[0].units.items():
        before, after = (np.stack([run.resampled[metric] for run in side]) for side in sides)
        metrics[metric] = _difference(before, after, images)
    before, after = (np.stack([run.class_ap for run in side]) for side in sides)
    by_class = {
        name: _difference(before[..., label], after[..., label], baseline[0].class_units[label])
        for label, name in enumerate(classes)
    }
    return Differences(metrics, by_class)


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
                    "--whole-split if they were"
                )
    return None


def _differences(findings: Findings, contrast: Contrast, iou_type: IouType) -> Differences:
    arms, classes = findings.sides(contrast), findings.dataset.classes
    if contrast in findings.withheld:
        return Differences(dict.fromkeys(findings.scored[arms[0]][iou_type][0].units), dict.fromkeys(classes))
    # A model that diverged is so under either NMS, and says nothing of them.
    before, after = (
        findings.finished(arm, iou_type) if contrast.topic == "NMS" else findings.scored[arm][iou_type] for arm in arms
    )
    return _contrast(before, after, classes)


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


def analyse(comparison: Comparison, folder: Path, dataset: Dataset) -> Findings:
    counts, iou_types = resample_dataset(dataset), comparison.iou_types
    findings = Findings(comparison, folder, dataset, {}, {}, {})
    runs = [(arm, run) for arm in comparison.arms for run in arm.runs]
    with Bar("Resampling the images") as bar:
        for done, (arm, run) in enumerate(runs, start=1):
            results = results_of(run, folder, dataset)
            for iou_type in iou_types:
                history = _history(run, folder, iou_type)
                scored = _score(dataset, results, iou_type, counts, comparison.scoring, history)
                findings.scored.setdefault(arm, {}).setdefault(iou_type, []).append(scored)
            bar.update(done, len(runs))

    for contrast in comparison.contrasts:
        if reason := _why_withheld(findings, contrast):
            findings.withheld[contrast] = reason
        findings.differences[contrast] = {each: _differences(findings, contrast, each) for each in iou_types}
    for iou_type in iou_types:
        by_contrast = {contrast: found[iou_type] for contrast, found in findings.differences.items()}
        _correct([found for contrast, found in by_contrast.items() if contrast.topic in CORRECTED_TOPICS])
        for contrast, found in by_contrast.items():
            _count_divergences(found, *findings.sides(contrast))
    return findings
