"""The search over NMS settings, and the cross-validation that says what it gains on new images.

The best of some hundred settings always looks better than it is on the images that chose it. So the images
are cut into folds, and each fold is scored with the setting that the other folds chose. The grid is fixed, so
that no fold has a say in what is tried on it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ciou_plugin.evaluation.bootstrap import class_scores, mean_of_classes, resample_dataset, units
from ciou_plugin.evaluation.interval import Difference, difference
from ciou_plugin.evaluation.matches import match
from ciou_plugin.evaluation.metrics import Scores
from ciou_plugin.evaluation.operating_point import Ranking, best_cuts, rank, tally
from ciou_plugin.evaluation.results import Results
from ciou_plugin.experiments.tune.replay import Replay, Setting, SoftNms
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions, merge_only, plain_nms
from ciou_plugin.progress import track

Metric = Literal["ap", "f1", "count"]
F1, COUNT_ERROR = "F1", "count error"
KEYS = {"ap": "AP", "f1": F1, "count": COUNT_ERROR}  # of each metric, among the gains

FOLDS = 5
PLAIN_THRESHOLDS = [percent / 100 for percent in range(20, 95, 5)]
SOFT = (SoftNms("linear", 0.3), SoftNms("linear", 0.5), SoftNms("gaussian"))
DECAYS = ((0.15, 0.1), (0.25, 0.2), (0.35, 0.2), (0.35, 0.3), (0.45, 0.3), (0.45, 0.6))  # decay_threshold and sigma
MERGES = ((None, 1.0), (0.6, 2.5), (0.5, 1.0), (0.7, 5.0))  # merge_threshold and merge_power
PAPER = (
    *(NMSOptions(criterion=criterion, iou_threshold=t) for criterion in ("diou", "ciou") for t in (0.4, 0.5, 0.6)),
    NMSOptions(decay="overlap"),
    NMSOptions(decay="distance"),
    NMSOptions(decay="distance", merge_threshold=0.8),
)
ACROSS_CLASSES = (*map(plain_nms, (0.5, 0.6, 0.7, 0.8)), *map(merge_only, (0.5, 0.6, 0.7, 0.8)), RECIPE_NMS)
ROWS = {
    "stock": "stock NMS",
    "plain": "tuned plain NMS",
    "soft": "best Soft-NMS",
    "merge": "merge-only rule",
    "default": "recipes' rule",
    "tuned": "tuned rule",
}


def is_plain(setting: NMSOptions) -> bool:
    return setting.criterion == "iou" and not setting.weighs_scores


def grid(stock_threshold: float, across_classes: bool = True) -> list[NMSOptions]:
    """The stock setting first, and simpler ones before others: of equally good settings, the first is chosen."""
    undecayed = [plain_nms(threshold) for threshold in (0.3, 0.4, 0.5, 0.6, 0.7)]
    decayed = [
        replace(RECIPE_NMS, iou_threshold=threshold, decay_threshold=onset, sigma=sigma)
        for threshold in (0.5, 0.6, 0.7)
        for onset, sigma in DECAYS
    ]
    ours = [
        replace(options, merge_threshold=threshold, merge_power=power)
        for options in undecayed + decayed
        for threshold, power in MERGES
    ]
    plain = map(plain_nms, (stock_threshold, *PLAIN_THRESHOLDS))
    across = [replace(each, class_agnostic=True) for each in ACROSS_CLASSES if across_classes]
    return list(dict.fromkeys([*plain, merge_only(stock_threshold), RECIPE_NMS, *ours, *PAPER, *across]))


@dataclass(frozen=True)
class Search:
    """The keys are those of `ROWS`. "plain", "soft" and "tuned" are each the best of their sort."""

    metric: Metric
    tried: dict[Setting, float]  # the metric's value on all images
    settings: dict[str, Setting]  # as chosen on all images. A stock NMS that cannot be replayed has none
    cuts: dict[str, np.ndarray]  # unless the metric is AP: the cut of each class, and last the one that all share
    scores: dict[str, Scores]  # of those, on all images
    held_out: dict[str, Results]  # each image with the setting that the other folds chose
    gains: dict[tuple[str, str], dict[str, Difference | None]]  # on those, of a row over another

    def gain(self, row: str, baseline: str = "stock") -> Difference | None:
        """In the metric that was tuned for. A count error is divided by 100, as tables and plots multiply it again."""
        gain = self.gains[row, baseline][KEYS[self.metric]]
        if gain is None or self.metric != "count":
            return gain
        return replace(gain, mean=gain.mean / 100, low=gain.low / 100, high=gain.high / 100)

    @property
    def winner(self) -> str:
        """The recipes' rule, unless tuning does better on images that had no say in it."""
        gain = self.gain("tuned", "default")
        return "tuned" if gain and (-gain.mean if self.metric == "count" else gain.mean) > 0 else "default"


def search(replay: Replay, options: Sequence[NMSOptions], stock: NMSOptions | Results, metric: Metric = "ap") -> Search:
    """`stock` is the setting that gives the host's own detections, or those themselves where none does.

    The first of `options` has the stock NMS's threshold.
    """
    dataset = replay.dataset
    fold = (np.random.default_rng(0).permutation(dataset.group_count) % FOLDS)[dataset.groups]
    subsets = np.array([fold != left_out for left_out in (-1, *range(FOLDS))])  # all, then all but each fold
    rows: dict[str, Sequence[Setting]] = {
        "stock": [stock] if isinstance(stock, NMSOptions) else [],
        "plain": [each for each in options if is_plain(each)],
        "soft": SOFT if replay.soft_nms else [],
        "merge": [merge_only(options[0].iou_threshold)],
        "default": [RECIPE_NMS],
        "tuned": options,
    }
    merits, cuts = {}, {}
    for each in track(dict.fromkeys(itertools.chain(*rows.values())), "Trying settings"):
        merits[each], cuts[each] = _try(replay, replay.results(each), metric, subsets)

    settings, on_all, held_out, row_cuts = {}, {}, {}, {}
    if isinstance(stock, Results):
        on_all["stock"] = held_out["stock"] = stock
        _, row_cuts["stock"] = _try(replay, stock, metric, subsets)
    for name in filter(rows.get, rows):
        best = [rows[name][at] for at in np.argmax([merits[each] for each in rows[name]], axis=0)]
        settings[name], on_all[name] = best[0], replay.results(best[0])
        held_out[name] = replay.results([best[1 + at] for at in fold])
        row_cuts[name] = np.array([cuts[each][subset] for subset, each in enumerate(best)])
    final_cuts = {name: each[0] for name, each in row_cuts.items() if metric != "ap"}
    digits = 6 if metric == "count" else 12  # rounding removes the F1 that breaks ties of counts
    return Search(
        metric=metric,
        tried={each: abs(round(float(values[0]), digits)) for each, values in merits.items()},
        settings=settings,
        cuts=final_cuts,
        scores={name: replay.score(each, final_cuts.get(name)) for name, each in on_all.items()},
        held_out=held_out,
        gains=_gains(replay, held_out, {name: each[1 + fold] for name, each in row_cuts.items()}, metric),
    )


def _try(replay: Replay, results: Results, metric: Metric, subsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On each subset of the images: the merit, of which more is better, and the cuts that give it."""
    [matches] = match(results, "bbox")
    counts = subsets.astype(np.int32)
    if metric == "ap":
        return np.nan_to_num(mean_of_classes(class_scores(matches, counts)["AP"])), np.zeros(len(subsets))
    ranking = rank(matches)
    lowest = round((replay.score_threshold or 0) + 1e-4, 8)  # a cut lies above the host's own threshold
    cuts = np.maximum([best_cuts(ranking, metric, subset) for subset in subsets], lowest)
    figures = [_at_cuts(ranking, each[ranking.labels], weights) for each, weights in zip(cuts, counts, strict=True)]
    f1, error = np.transpose(figures)
    return (f1 if metric == "f1" else 1e-8 * f1 - error), cuts  # counts often tie


def _at_cuts(ranking: Ranking, cuts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """F1 and the count error, with a cut for each detection. Each row of `counts` weighs the images."""
    found, true, _, objects, miscounted = (counts @ tally(ranking, cuts)).T
    return 2 * true / np.maximum(found + objects, 1), miscounted / np.maximum(counts.sum(axis=-1), 1)


def _gains(
    replay: Replay, held_out: dict[str, Results], cuts: dict[str, np.ndarray], metric: Metric
) -> dict[tuple[str, str], dict[str, Difference | None]]:
    """Of every row over the stock NMS, and of the tuned one over every row. `cuts` are images x classes."""
    counts, resampled = resample_dataset(replay.dataset), {}
    for name, results in held_out.items():
        [matches] = match(results, "bbox")
        if metric == "ap":
            resampled[name] = {key: mean_of_classes(values) for key, values in class_scores(matches, counts).items()}
        else:
            ranking = rank(matches)
            f1, error = _at_cuts(ranking, cuts[name][ranking.images, ranking.labels], counts)
            resampled[name] = {F1: f1, COUNT_ERROR: error}
    images = units(replay.dataset, matches)

    def gain(after: str, before: str, key: str) -> Difference | None:
        found = difference(resampled[before][key][None], resampled[after][key][None], images)
        if found and key == COUNT_ERROR and found.verdict != "no clear difference":  # less is better
            return replace(found, verdict="better" if found.mean < 0 else "worse")
        return found

    return {
        (after, before): {key: gain(after, before, key) for key in resampled[after]}
        for before, after in itertools.combinations(resampled, 2)
        if before == "stock" or after == "tuned"
    }
