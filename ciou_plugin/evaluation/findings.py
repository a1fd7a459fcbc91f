"""From a comparison's results files to its figures: each setup's scores and each contrast's differences."""

import statistics
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.bootstrap import (
    AP_AT_EACH_IOU,
    class_scores,
    mean_of_classes,
    precision_curves,
    resample_dataset,
    units,
)
from ciou_plugin.evaluation.comparison import Comparison, Contrast, Scoring, Setup
from ciou_plugin.evaluation.convergence import SHARES, Arrival, Curve, arrival
from ciou_plugin.evaluation.interval import Difference, difference, holm
from ciou_plugin.evaluation.matches import ALL, match
from ciou_plugin.evaluation.metrics import SIZES, Scores, evaluate
from ciou_plugin.evaluation.mistakes import error_types, mistakes_per_image
from ciou_plugin.evaluation.results import Results
from ciou_plugin.files import read_stored
from ciou_plugin.progress import track

ROW_TOPICS = ("Loss", "Results")  # in which rows are set against a baseline, with all else equal
Metric = str | int  # a name such as "AP75", or a label, which stands for that class's AP
Differences = dict[Metric, Difference | None]  # of one contrast, for boxes or masks. None cannot be judged


@dataclass(frozen=True)
class Scored:
    """One run's boxes or masks, scored on the data set and on each resample of it."""

    scores: Scores
    summary: dict[str, float | None]  # that of `scores`, and the AP at each IoU
    resampled: dict[Metric, np.ndarray]  # its value on each resample
    units: dict[Metric, int]  # how many images, or groups of them, hold an object that it counts
    curves: np.ndarray  # IoU thresholds x recall levels
    mistakes: np.ndarray  # for each image, at the operating point
    error_types: dict[str, float] | None
    detections: np.ndarray  # how many each image has
    history: Curve  # the AP at each validation
    steps: list[dict[str, Any]]  # the training loss and the seconds of a step, up to each "iteration"


@dataclass(frozen=True)
class Findings:
    comparison: Comparison
    folder: Path
    dataset: Dataset
    scored: dict[Setup, dict[IouType, list[Scored]]]  # a list has one for each seed
    differences: dict[Contrast, dict[IouType, Differences]]
    withheld: dict[Contrast, str]  # why these have no verdict

    @property
    def seeds(self) -> int:
        return len(self.comparison.setups[0].runs)

    @property
    def sample(self) -> Scored:
        """Any run, for what all have in common: the cap, and the names of the metrics."""
        return self.first_scored(self.comparison.setups[0])[0]

    @property
    def headline_metrics(self) -> tuple[str, ...]:
        return "AP", "AP75", f"AR{self.sample.scores.max_dets}"

    def sides(self, contrast: Contrast) -> tuple[Setup, Setup]:
        """The baseline and the candidate."""
        return self.comparison.setups[contrast.baseline], self.comparison.setups[contrast.candidate]

    def over_seeds(self, setup: Setup, iou_type: IouType, metric: str) -> list[float]:
        """Empty where the metric is undefined. A run that diverged counts as 0."""
        return [value for run in self.scored[setup][iou_type] if (value := run.summary[metric]) is not None]

    def first_scored(self, setup: Setup) -> list[Scored]:
        """For what boxes and masks have in common."""
        return self.scored[setup][self.comparison.iou_types[0]]

    def finished(self, setup: Setup, iou_type: IouType) -> list[Scored]:
        """The runs that did not diverge."""
        return [each for run, each in zip(setup.runs, self.scored[setup][iou_type], strict=True) if not run.diverged]

    def arrivals(self, iou_type: IouType) -> dict[float, tuple[float, dict[Setup, Arrival]]]:
        """For each share of the first row's final AP: that AP, and how soon each trained row reaches it."""
        finals = [run.summary["AP"] or 0.0 for run in self.finished(self.comparison.setups[0], iou_type)]
        curves = {
            setup: [run.history for run in scored[iou_type]]
            for setup, scored in self.scored.items()
            if any(run.history for run in scored[iou_type])
        }
        if not (curves and any(finals)):
            return {}
        targets = {share: share * statistics.mean(finals) for share in SHARES}
        return {
            share: (target, {setup: arrival(each, target) for setup, each in curves.items()})
            for share, target in targets.items()
        }


class Overview(NamedTuple):
    """Several comparisons by their names, and the folder that holds their common table and plot."""

    folder: Path
    comparisons: dict[str, Findings]


def _score(
    dataset: Dataset, results: Results, iou_type: IouType, counts: np.ndarray, how: Scoring, log: dict
) -> Scored:
    matches, *of_sizes = match(dataset, results, iou_type, [ALL, *SIZES.values()], max_dets=how.max_dets)
    by_class = class_scores(matches, counts, AP_AT_EACH_IOU)
    resampled: dict[Metric, np.ndarray] = {metric: mean_of_classes(values) for metric, values in by_class.items()}
    independent = dict.fromkeys(resampled, units(dataset, matches))
    for size, of_size in zip(SIZES, of_sizes, strict=True):
        resampled[f"AP{size}"] = mean_of_classes(class_scores(of_size, counts)["AP"])
        independent[f"AP{size}"] = units(dataset, of_size)
    for label, values in enumerate(by_class["AP"].T):
        resampled[label], independent[label] = values, units(dataset, matches, label)
    scores = evaluate(dataset, results, iou_type, max_dets=how.max_dets, score_threshold=how.score_threshold)
    validations = [each for each in log.get("validations", ()) if iou_type in each]
    return Scored(
        scores=scores,
        summary={**{name: float(resampled[name][0]) for name in AP_AT_EACH_IOU}, **scores.summary},
        resampled=resampled,
        units=independent,
        curves=precision_curves(matches),
        mistakes=mistakes_per_image(matches, scores.operating_point.score_threshold),
        error_types=error_types(dataset, results, iou_type, matches.max_dets),
        detections=np.bincount(results.image, minlength=len(dataset.image_ids)),
        history={each["iteration"]: each[iou_type]["AP"] or 0.0 for each in validations},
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
    if all(setup.diverged == len(setup.runs) for setup in sides):
        return "every run diverged"
    for setup, other in () if findings.comparison.scoring.whole_split else (sides, sides[::-1]):
        for run, own, partner in zip(setup.runs, *map(findings.first_scored, (setup, other)), strict=True):
            if run.foreign and _lacks_images(own.detections, partner.detections):
                return (
                    f"{run.results} has no detection on {own.scores.images_without_detections:,} of "
                    f"{own.scores.images:,} images, and its partner on {partner.scores.images_without_detections:,}. "
                    "Run both on the same images, or add `whole_split` if they were"
                )
    return None


def _differences(findings: Findings, contrast: Contrast, iou_type: IouType) -> Differences:
    setups = findings.sides(contrast)
    sides = [findings.scored[setup][iou_type] for setup in setups]
    units, sequential = sides[0][0].units, findings.comparison.precision is not None
    if contrast.topic == "NMS":  # a model that diverged is so under either NMS, and says nothing of them
        sides = [findings.finished(setup, iou_type) for setup in setups]
    differences: Differences = dict.fromkeys(units)
    for metric in () if contrast in findings.withheld else units:
        before, after = (np.stack([run.resampled[metric] for run in side]) for side in sides)
        if found := difference(before, after, units[metric], sequential):
            differences[metric] = replace(found, low=max(found.low, -1.0), high=min(found.high, 1.0))
    return differences


def _correct(findings: Findings, contrasts: list[Contrast], iou_type: IouType) -> None:
    """Correct the verdicts for their number. The row that diverges more often is never called the better one."""
    family = [findings.differences[contrast][iou_type] for contrast in contrasts]
    for metric in family[0] if family else ():
        for contrast, table, found in zip(contrasts, family, holm([each[metric] for each in family]), strict=True):
            baseline, candidate = findings.sides(contrast)
            if found and found.mean * (candidate.diverged - baseline.diverged) > 0:
                found = replace(found, verdict="no clear difference")
            table[metric] = found


def analyse(comparison: Comparison, folder: Path, dataset: Dataset, known: dict | None = None) -> Findings:
    """`known` keeps each run's scores, so that a later call with more seeds scores only the new runs."""
    counts, iou_types = resample_dataset(dataset), comparison.iou_types
    known = {} if known is None else known
    new = [run for setup in comparison.setups for run in setup.runs if run not in known]
    for run in track(new, "Resampling the images"):
        results = comparison.scoring.read(run, folder, dataset)
        log = read_stored(folder / run.history) if run.history and not run.diverged else {}
        known[run] = {each: _score(dataset, results, each, counts, comparison.scoring, log) for each in iou_types}
    scored = {
        setup: {each: [known[run][each] for run in setup.runs] for each in iou_types} for setup in comparison.setups
    }

    findings = Findings(comparison, folder, dataset, scored, {}, {})
    for contrast in comparison.contrasts:
        if reason := _why_withheld(findings, contrast):
            findings.withheld[contrast] = reason
        findings.differences[contrast] = {each: _differences(findings, contrast, each) for each in iou_types}
    for iou_type, topics in product(iou_types, (ROW_TOPICS, ["Loss and NMS"])):
        _correct(findings, [each for each in comparison.contrasts if each.topic in topics], iou_type)
    return findings
