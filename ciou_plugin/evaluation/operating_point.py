"""A detector cut at one score: precision, recall, F1, duplicates and the error of its counts, at IoU 0.5."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ciou_plugin.evaluation.matches import AT_50, Matches, stable_order
from ciou_plugin.evaluation.overlaps import place_in_run


@dataclass(frozen=True)
class OperatingPoint:
    """All classes together. Detections on a crowd count neither way."""

    score_threshold: float  # scores at or above it are kept
    precision: float | None  # None where nothing is kept
    recall: float | None  # None where there is no object
    f1: float
    duplicates: int  # false detections of an object that a better one has found
    count_error: float  # the mean over the images of |detections - objects|


class Ranking(NamedTuple):
    """The detections that count at IoU 0.5, by falling score."""

    scores: np.ndarray
    images: np.ndarray
    true: np.ndarray
    duplicate: np.ndarray
    objects: np.ndarray  # for each image


class Tally(NamedTuple):
    """Counts for each image. The methods weigh the images by each row of `counts`, such as the bootstrap's."""

    detections: np.ndarray
    true: np.ndarray
    duplicates: np.ndarray
    objects: np.ndarray

    def f1(self, counts: np.ndarray) -> np.ndarray:
        return 2 * (counts @ self.true) / np.maximum(counts @ (self.detections + self.objects), 1)

    def count_error(self, counts: np.ndarray) -> np.ndarray:
        return counts @ np.abs(self.detections - self.objects) / np.maximum(counts.sum(axis=-1), 1)


def rank(matches: Matches) -> Ranking:
    order = np.argsort(-matches.scores, kind="stable")
    order = order[matches.ignored[order] >> AT_50 & 1 == 0]
    true = matches.hits[order] >> AT_50 & 1 == 1
    duplicate = matches.on_object[order] & ~true
    return Ranking(matches.scores[order], matches.images[order], true, duplicate, matches.objects.sum(axis=0))


def tally(ranking: Ranking, threshold: float | np.ndarray) -> Tally:
    """At one threshold, or at one for each image."""
    kept = ranking.scores >= (threshold[ranking.images] if isinstance(threshold, np.ndarray) else threshold)
    sorts = (kept, kept & ranking.true, kept & ranking.duplicate)
    found, true, duplicates = (np.bincount(ranking.images[rows], minlength=len(ranking.objects)) for rows in sorts)
    return Tally(found, true, duplicates, ranking.objects)


def best_threshold(ranking: Ranking, aim: Literal["f1", "count"] = "f1", images: np.ndarray | None = None) -> float:
    """The threshold with the best F1 or the least count error, on the images where the mask `images` is true.

    It is a short decimal between two scores, so that it cuts at the same place when printed, or under `>` for `>=`.
    """
    rows = slice(None) if images is None else images[ranking.images]
    scores, owners, true = ranking.scores[rows], ranking.images[rows], ranking.true[rows]
    if not len(scores):
        return 0.0
    if aim == "f1":
        objects = ranking.objects.sum() if images is None else ranking.objects[images].sum()
        merit = np.cumsum(true) / (np.arange(1, len(scores) + 1) + objects)
    else:
        order = stable_order(owners)
        lacking = np.empty(len(scores), bool)  # its image has too few detections without it
        lacking[order] = place_in_run(owners[order]) < ranking.objects[owners[order]]
        merit = np.cumsum(np.where(lacking, 1.0, -1.0))
    merit[:-1][scores[1:] == scores[:-1]] = -np.inf  # no threshold parts equal scores
    last = int(merit.argmax())
    lowest = float(scores[last])
    return _between(float(scores[last + 1]) if last + 1 < len(scores) else lowest - abs(lowest) / 100, lowest)


def _between(low: float, high: float) -> float:
    middle = low / 2 + high / 2
    decimals = (round(middle, digits) for digits in range(1, 18))
    return next((each for each in decimals if low < each < high and abs(each - middle) < (high - low) / 4), high)


def operating_point(matches: Matches, score_threshold: float | None = None) -> OperatingPoint:
    """At the given threshold, or else at that of the best F1."""
    ranking = rank(matches)
    threshold = best_threshold(ranking) if score_threshold is None else score_threshold
    counted = tally(ranking, threshold)
    found, true, duplicates, objects = (int(column.sum()) for column in counted)
    once = np.ones(len(ranking.objects))
    precision, recall = true / found if found else None, true / objects if objects else None
    return OperatingPoint(
        threshold, precision, recall, float(counted.f1(once)), duplicates, float(counted.count_error(once))
    )
