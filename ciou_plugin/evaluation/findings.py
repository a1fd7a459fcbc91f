"""From a comparison's results files to its figures: each arm's scores and each contrast's differences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.bootstrap import class_scores, mean_of_classes, precision_curves, resample_counts
from ciou_plugin.evaluation.comparison import Arm, Comparison, Contrast
from ciou_plugin.evaluation.interval import Difference, difference
from ciou_plugin.evaluation.matches import Mistakes, match, mistakes
from ciou_plugin.evaluation.metrics import ALL, LARGE, MEDIUM, SMALL, evaluate
from ciou_plugin.evaluation.results import Results, read_results
from ciou_plugin.progress import Bar

HEADLINE_METRICS = ("AP", "AP75", "AR100")
SIZES = {"APs": SMALL, "APm": MEDIUM, "APl": LARGE}


@dataclass(frozen=True)
class Scored:
    """One run's boxes or masks, scored on the data set and on each resample of it."""

    summary: dict[str, float | None]
    resampled: dict[str, np.ndarray]  # metric -> its value on each resample
    class_ap: np.ndarray  # resamples x classes
    images: dict[str, int]  # metric -> how many images hold an object that it counts
    class_images: np.ndarray
    curves: np.ndarray  # IoU thresholds x recall levels
    mistakes: Mistakes


@dataclass(frozen=True)
class Differences:
    """What one contrast shows, for boxes or for masks. None where too few images hold such objects."""

    metrics: dict[str, Difference | None]
    classes: dict[str, Difference | None]  # in AP


@dataclass(frozen=True)
class Findings:
    comparison: Comparison
    folder: Path
    dataset: Dataset
    scored: dict[Arm, dict[IouType, list[Scored]]]  # a list has one for each seed
    differences: dict[Contrast, dict[IouType, Differences]]

    @property
    def seeds(self) -> int:
        return len(self.comparison.arms[0].runs)

    def sides(self, contrast: Contrast) -> tuple[Arm, Arm]:
        """The baseline and the candidate."""
        return self.comparison.arms[contrast.baseline], self.comparison.arms[contrast.candidate]

    def over_seeds(self, arm: Arm, iou_type: IouType, metric: str) -> list[float]:
        """Empty where the metric is undefined."""
        return [value for run in self.scored[arm][iou_type] if (value := run.summary[metric]) is not None]


def score(dataset: Dataset, results: Results, iou_type: IouType, counts: np.ndarray) -> Scored:
    matches, *of_sizes = match(dataset, results, iou_type, [ALL, *SIZES.values()])
    by_class = class_scores(matches, counts)
    resampled = {metric: mean_of_classes(values) for metric, values in by_class.items()}
    images = dict.fromkeys(by_class, int(matches.objects.any(axis=0).sum()))
    for metric, of_size in zip(SIZES, of_sizes, strict=True):
        resampled[metric] = mean_of_classes(class_scores(of_size, counts)["AP"])
        images[metric] = int(of_size.objects.any(axis=0).sum())
    return Scored(
        summary=dict(evaluate(dataset, results, iou_type).summary),
        resampled=resampled,
        class_ap=by_class["AP"],
        images=images,
        class_images=np.count_nonzero(matches.objects, axis=1),
        curves=precision_curves(matches),
        mistakes=mistakes(matches),
    )


def contrast(baseline: Sequence[Scored], candidate: Sequence[Scored], classes: Sequence[str]) -> Differences:
    sides = (baseline, candidate)
    metrics = {}
    for metric, images in baseline[0].images.items():
        before, after = (np.stack([run.resampled[metric] for run in side]) for side in sides)
        metrics[metric] = difference(before, after, images)
    before, after = (np.stack([run.class_ap for run in side]) for side in sides)
    by_class = {
        name: difference(before[..., label], after[..., label], baseline[0].class_images[label])
        for label, name in enumerate(classes)
    }
    return Differences(metrics, by_class)


def analyse(comparison: Comparison, folder: Path, dataset: Dataset) -> Findings:
    counts = resample_counts(len(dataset.images))
    kinds = comparison.iou_types
    scored: dict[Arm, dict[IouType, list[Scored]]] = {arm: {kind: [] for kind in kinds} for arm in comparison.arms}
    runs = [(arm, run) for arm in comparison.arms for run in arm.runs]
    with Bar("Resampling the images") as bar:
        for done, (arm, run) in enumerate(runs, start=1):
            results = read_results(folder / run.results, dataset)
            for kind in kinds:
                scored[arm][kind].append(score(dataset, results, kind, counts))
            bar.update(done, len(runs))

    differences = {}
    for pair in comparison.contrasts:
        baseline, candidate = scored[comparison.arms[pair.baseline]], scored[comparison.arms[pair.candidate]]
        differences[pair] = {kind: contrast(baseline[kind], candidate[kind], dataset.classes) for kind in kinds}
    return Findings(comparison, folder, dataset, scored, differences)
