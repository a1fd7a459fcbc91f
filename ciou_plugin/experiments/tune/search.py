"""The search over NMS settings, and the cross-validation that says what it gains on new images.

The best of some hundred settings always looks better than it is on the images that chose it. So the images are cut into
folds, and each fold is scored with the setting that the other folds chose. The grid is fixed, so that no fold has a say
in what is tried on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.evaluation.bootstrap import class_scores, mean_of_classes, resample_counts
from ciou_plugin.evaluation.interval import Difference, difference
from ciou_plugin.evaluation.matches import match
from ciou_plugin.evaluation.metrics import ALL, Scores, evaluate, evaluator
from ciou_plugin.evaluation.results import Results
from ciou_plugin.experiments.tune.replay import Replay
from ciou_plugin.ops.options import NMSOptions
from ciou_plugin.progress import track

FOLDS = 5
PLAIN_THRESHOLDS = [percent / 100 for percent in range(20, 95, 5)]
THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7)
CRITERIA = (("iou", 1.0), ("diou", 0.6), ("ciou", 1.0))  # with beta
DECAYS = ((None, 0.2), ("overlap", 0.2), ("overlap", 0.5), ("distance", 0.2), ("distance", 0.5))  # with sigma
MERGES = (None, 0.5, 0.65, 0.8)
CONTRASTS = (("tuned", "stock"), ("tuned", "plain"), ("plain", "stock"))  # candidate, baseline


def plain(threshold: float) -> NMSOptions:
    return NMSOptions(criterion="iou", iou_threshold=threshold)


def is_plain(options: NMSOptions) -> bool:
    return options == plain(options.iou_threshold)


def grid(stock_threshold: float) -> list[NMSOptions]:
    """The stock setting first, and simpler ones before others: of equally good settings, the first is chosen."""
    ours = [
        NMSOptions(
            iou_threshold=threshold, criterion=criterion, beta=beta, decay=decay, sigma=sigma, merge_threshold=merge
        )
        for (decay, sigma), merge, (criterion, beta), threshold in itertools.product(
            DECAYS, MERGES, CRITERIA, THRESHOLDS
        )
    ]
    return list(dict.fromkeys([plain(stock_threshold), *map(plain, PLAIN_THRESHOLDS), *ours]))


@dataclass(frozen=True)
class Search:
    """Settings go by the names "stock", "plain" (the best plain NMS) and "tuned" (the best of all)."""

    tried: dict[NMSOptions, float]  # box AP on all images
    settings: dict[str, NMSOptions]  # as chosen on all images
    scores: dict[str, Scores]  # of those, on all images
    gains: dict[tuple[str, str], dict[str, Difference | None]]  # on held-out images, for each of CONTRASTS


def _box_ap(replay: Replay, options: NMSOptions, subsets: dict[str, list[int]]) -> list[float]:
    scorer = evaluator(replay.dataset, replay.results(options), "bbox")
    scorer.params.area_rng = [scorer.params.area_rng[ALL]]
    scorer.params.area_rng_lbl = [scorer.params.area_rng_lbl[ALL]]
    scorer.params.max_dets = scorer.params.max_dets[-1:]
    scorer.evaluate()
    sliced = scorer.slice_by(subsets)
    return [sliced[name]["AP"] for name in ("_overall", *subsets)]


def _gains(dataset: Dataset, results: dict[str, Results]) -> dict[tuple[str, str], dict[str, Difference | None]]:
    counts = resample_counts(len(dataset.image_ids))
    resampled = {}
    for name, each in results.items():
        [matches] = match(dataset, each, "bbox")
        resampled[name] = {metric: mean_of_classes(by)[None] for metric, by in class_scores(matches, counts).items()}
    images = int(matches.objects.any(axis=0).sum())
    return {
        (after, before): {
            metric: difference(resampled[before][metric], values, images) for metric, values in resampled[after].items()
        }
        for after, before in CONTRASTS
    }


def search(replay: Replay, options: Sequence[NMSOptions], stock: NMSOptions | Results) -> Search:
    """`stock` is the setting that gives the host's own detections, or those themselves where none does."""
    dataset = replay.dataset
    fold = np.random.default_rng(0).permutation(len(dataset.image_ids)) % FOLDS
    others = {str(left_out): (np.flatnonzero(fold != left_out) + 1).tolist() for left_out in range(FOLDS)}
    ap = np.array([_box_ap(replay, each, others) for each in track(options, len(options), "Trying settings")])
    plain_ap = np.where([[is_plain(each)] for each in options], ap, -np.inf)
    best = {"plain": plain_ap.argmax(axis=0), "tuned": ap.argmax(axis=0)}  # on all images, then without each fold

    settings = {name: options[rows[0]] for name, rows in best.items()}
    if isinstance(stock, NMSOptions):
        settings["stock"], stock = stock, replay.results(stock)
    on_all = {"stock": stock, **{name: replay.results(settings[name]) for name in best}}
    held_out = {name: replay.results([options[at] for at in rows[1 + fold]]) for name, rows in best.items()}
    return Search(
        tried=dict(zip(options, ap[:, 0].tolist(), strict=True)),
        settings=settings,
        scores={name: evaluate(dataset, results, "bbox") for name, results in on_all.items()},
        gains=_gains(dataset, {"stock": stock, **held_out}),
    )
