"""From a comparison's results files to its figures: each setup's scores and each contrast's differences."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation import bootstrap
from ciou_plugin.evaluation.comparison import Comparison, Contrast, RunFiles, Setup
from ciou_plugin.evaluation.convergence import SHARES, Arrival, arrival
from ciou_plugin.evaluation.interval import Difference, difference, holm
from ciou_plugin.evaluation.matches import SIZES, match
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.mistakes import error_types, mistakes_per_image
from ciou_plugin.evaluation.results import Results
from ciou_plugin.files import read_stored
from ciou_plugin.progress import track

ROW_TOPICS = ("Loss", "Results")  # in which rows are set against a baseline, with all else equal
Metric = str | int  # a name such as "AP75", or a label, which stands for that class's AP


class Scored:
    """One run's boxes or masks, scored on the data set and on each resample of it."""

    def __init__(self, results: Results, iou_type: IouType, counts: np.ndarray, cut: float | None, log: dict) -> None:
        dataset = results.dataset
        matches, *of_sizes = matched = match(results, iou_type, by_size=True)
        by_class = bootstrap.class_scores(matches, counts, bootstrap.AP_AT_EACH_IOU)
        # For each metric: how many images, or groups of them, hold an object that it counts.
        self.units: dict[Metric, int] = dict.fromkeys(by_class, bootstrap.units(dataset, matches))
        for size, of_size in zip(SIZES, of_sizes, strict=True):
            by_class[f"AP{size}"] = bootstrap.class_scores(of_size, counts)["AP"]
            self.units[f"AP{size}"] = bootstrap.units(dataset, of_size)
        self.resampled: dict[Metric, np.ndarray] = {  # each metric's value on each resample
            metric: bootstrap.mean_of_classes(values) for metric, values in by_class.items()
        }
        for label, values in enumerate(by_class["AP"].T):
            self.resampled[label], self.units[label] = values, bootstrap.units(dataset, matches, label)

        self.scores = evaluate(results, iou_type, score_threshold=cut, matched=matched)
        self.error_types = error_types(results, iou_type)
        at_each_iou = {name: float(self.resampled[name][0]) for name in bootstrap.AP_AT_EACH_IOU}
        point = self.scores.operating_point
        self.figures = at_each_iou | self.scores.summary | vars(point) | (self.error_types or {})
        self.curves = bootstrap.precision_curves(matches)  # IoU thresholds x recall levels
        self.mistakes = mistakes_per_image(matches, point.score_threshold)
        validations = [each for each in log.get("validations", ()) if iou_type in each]
        self.history = {each["iteration"]: each[iou_type]["AP"] or 0.0 for each in validations}


class ScoredRun(RunFiles, frozen=True, kw_only=True):
    scored: dict[IouType, Scored]
    detections: np.ndarray  # how many each image has
    steps: list[dict[str, Any]]  # the training loss and the seconds of a step, up to each "iteration"

    @property
    def first(self) -> Scored:
        """The boxes, unless only masks are scored."""
        return next(iter(self.scored.values()))


class ScoredSetup(Setup, frozen=True, eq=False):  # hashed by identity, as its runs hold arrays
    runs: tuple[ScoredRun, ...]

    def over_seeds(self, iou_type: IouType, figure: str, finished: bool = False) -> list[float]:
        """Empty where the figure is undefined. A run that diverged counts as 0, or with `finished` not at all."""
        values = (run.scored[iou_type].figures.get(figure) for run in self.runs if not (finished and run.diverged))
        return [value for value in values if value is not None]


class Outcome:
    """The answer to a `Contrast`."""

    def __init__(self, contrast: Contrast, setups: list[ScoredSetup], comparison: Comparison) -> None:
        self.topic = contrast.topic
        self.baseline, self.candidate = sides = setups[contrast.baseline], setups[contrast.candidate]
        self.withheld = _why_withheld(*sides, comparison.scoring.whole_split)  # why it has no verdict
        # A model that diverged is so under either NMS, and says nothing of them.
        runs = [[run for run in side.runs if not (run.diverged and self.topic == "NMS")] for side in sides]
        self.differences: dict[IouType, dict[Metric, Difference | None]] = {}  # None cannot be judged
        for iou_type, scored in self.baseline.runs[0].scored.items():
            self.differences[iou_type] = own = dict.fromkeys(scored.units)
            for metric in () if self.withheld else own:
                before, after = (np.stack([run.scored[iou_type].resampled[metric] for run in side]) for side in runs)
                if found := difference(before, after, scored.units[metric], comparison.precision is not None):
                    own[metric] = replace(found, low=max(found.low, -1.0), high=min(found.high, 1.0))


@dataclass(frozen=True)
class Findings:
    comparison: Comparison
    folder: Path
    dataset: Dataset
    setups: list[ScoredSetup]
    outcomes: list[Outcome]

    @property
    def seeds(self) -> int:
        return len(self.setups[0].runs)

    @property
    def sample(self) -> Scored:
        """Any run, for what all have in common: the cap, and the names of the metrics."""
        return self.setups[0].runs[0].first

    @property
    def headline_metrics(self) -> tuple[str, ...]:
        return "AP", "AP75", f"AR{self.sample.scores.max_dets}"

    def arrivals(self, iou_type: IouType) -> Iterator[tuple[float, float, dict[ScoredSetup, Arrival]]]:
        """Each share of the first row's final AP, that AP, and how soon each trained row reaches it."""
        finals = self.setups[0].over_seeds(iou_type, "AP", finished=True)
        curves = {setup: [run.scored[iou_type].history for run in setup.runs] for setup in self.setups}
        trained = {setup: each for setup, each in curves.items() if any(each)}
        if trained and any(finals):
            for share in SHARES:
                target = share * statistics.mean(finals)
                yield share, target, {setup: arrival(each, target) for setup, each in trained.items()}


class Overview(NamedTuple):
    """Several comparisons by their names, and the folder that holds their common table and plot."""

    folder: Path
    comparisons: dict[str, Findings]


def _lacks_images(own: np.ndarray, other: np.ndarray) -> bool:
    """Whether a run with these numbers of detections seems not to have seen images that the other one has.

    A score threshold empties some images too, but then it leaves many others with only a detection or two.
    """
    lacking = np.count_nonzero((own == 0) & (other > 0))
    nearly_empty = np.count_nonzero((own > 0) & (own <= 2))
    return lacking > max(min(2 * nearly_empty, len(own) / 5), len(own) / 100, 1)


def _why_withheld(baseline: ScoredSetup, candidate: ScoredSetup, whole_split: bool) -> str | None:
    runs, partners = baseline.runs + candidate.runs, candidate.runs + baseline.runs
    if all(run.diverged for run in runs):
        return "every run diverged"
    for run, partner in zip(runs, partners, strict=True):
        if run.foreign and not whole_split and _lacks_images(run.detections, partner.detections):
            own, other = run.first.scores, partner.first.scores
            return (
                f"{run.results} has no detection on {own.images_without_detections:,} of {own.images:,} images, "
                f"and its partner on {other.images_without_detections:,}. "
                "Run both on the same images, or add `whole_split` if they were"
            )
    return None


def _correct(family: list[Outcome], iou_type: IouType, metric: Metric) -> None:
    """Correct the verdicts for their number. The row that diverges more often is never called the better one."""
    corrected = holm([outcome.differences[iou_type][metric] for outcome in family])
    for outcome, found in zip(family, corrected, strict=True):
        if found and found.mean * (outcome.candidate.diverged - outcome.baseline.diverged) > 0:
            found = replace(found, verdict="no clear difference")
        outcome.differences[iou_type][metric] = found


def analyse(comparison: Comparison, folder: Path, dataset: Dataset, known: dict | None = None) -> Findings:
    """`known` keeps each run's scores, so that a later call with more seeds scores only the new runs."""
    iou_types, scoring = comparison.iou_types, comparison.scoring
    counts, known = bootstrap.resample_dataset(dataset), {} if known is None else known
    new = [run for setup in comparison.setups for run in setup.runs if run not in known]
    for run in track(new, "Resampling the images"):
        results = scoring.read(run, folder, dataset)
        log = read_stored(folder / run.history) if run.history and not run.diverged else {}
        known[run] = ScoredRun(
            **asdict(run),
            scored={each: Scored(results, each, counts, scoring.score_threshold, log) for each in iou_types},
            detections=np.bincount(results.image, minlength=len(dataset.image_ids)),
            steps=log.get("steps", []),
        )
    setups = [
        ScoredSetup(setup.model, setup.nms, tuple(known[run] for run in setup.runs), setup.config)
        for setup in comparison.setups
    ]
    outcomes = [Outcome(contrast, setups, comparison) for contrast in comparison.contrasts]
    findings = Findings(comparison, folder, dataset, setups, outcomes)
    for topics, iou_type, metric in product((ROW_TOPICS, ["Loss and NMS"]), iou_types, findings.sample.units):
        _correct([each for each in outcomes if each.topic in topics], iou_type, metric)
    return findings
