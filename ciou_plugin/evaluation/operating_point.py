"""A detector cut at a score: precision, recall, F1, duplicates and the error of its counts, at IoU 0.5."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ciou_plugin.evaluation.matches import AT_50, Matches
from ciou_plugin.evaluation.overlaps import place_among_equals, stable_order

FEWEST_OBJECTS = 20  # that a class needs for a cut of its own
Aim = Literal["f1", "count"]
Cut = float | np.ndarray


@dataclass(frozen=True)
class OperatingPoint:
    """All classes together. Detections on a crowd count neither way."""

    score_threshold: float  # scores at or above it are kept. The lowest cut, where classes have their own
    precision: float | None  # None where nothing is kept
    recall: float | None  # None where there is no object
    f1: float
    duplicates: int  # false detections of an object that a better one has found
    count_error: float  # |detections - objects| of each class, summed, as a mean over the images


class Ranking(NamedTuple):
    """The detections that count at IoU 0.5, by falling score."""

    scores: np.ndarray
    images: np.ndarray
    labels: np.ndarray
    true: np.ndarray
    duplicate: np.ndarray
    surplus: np.ndarray  # its image already has as many detections of its class as objects
    objects: np.ndarray  # classes x images


def rank(matches: Matches) -> Ranking:
    rows = np.flatnonzero(matches.ignored >> AT_50 & 1 == 0)
    rows = rows[np.argsort(-matches.scores[rows], kind="stable")]
    images, labels = matches.images[rows], np.searchsorted(matches.starts, rows, "right") - 1
    cells = labels * matches.objects.shape[1] + images
    surplus = place_among_equals(cells) >= matches.objects.ravel()[cells]
    true = matches.hits[rows] >> AT_50 & 1 == 1
    duplicate = matches.on_object[rows] & ~true
    return Ranking(matches.scores[rows], images, labels, true, duplicate, surplus, matches.objects)


def tally(ranking: Ranking, cut: Cut, by_class: bool = False) -> np.ndarray:
    """For each image or class, a row of counts: detections, true ones, duplicates, objects and miscounted.

    `cut` is one score, or one for each detection. Too many and too few are both miscounted, so that one
    class's surplus never hides another's lack.
    """
    owners, objects = ranking.labels if by_class else ranking.images, ranking.objects.sum(axis=int(by_class))
    kept = ranking.scores >= cut
    sorts = (kept, kept & ranking.true, kept & ranking.duplicate, kept & ranking.surplus)
    found, true, duplicates, surplus = (np.bincount(owners[rows], minlength=len(objects)) for rows in sorts)
    lacking = objects - (found - surplus)
    return np.column_stack([found, true, duplicates, objects, surplus + lacking])


def best_cuts(ranking: Ranking, aim: Aim, images: np.ndarray) -> np.ndarray:
    """The best cut for each class, and last the best that all share, on the images where the mask `images` is true.

    A class with too few objects to choose by gets the shared cut.
    """
    chosen, objects = np.flatnonzero(images[ranking.images]), ranking.objects.sum(axis=1, where=images)
    shared, labels = _best_cut(ranking, aim, chosen, objects.sum()), ranking.labels[chosen]
    of_classes = np.split(chosen[stable_order(labels)], np.bincount(labels, minlength=len(objects)).cumsum()[:-1])
    cuts = [
        _best_cut(ranking, aim, rows, count) if count >= FEWEST_OBJECTS and len(rows) else shared
        for rows, count in zip(of_classes, objects, strict=True)
    ]
    return np.array([*cuts, shared])


def _best_cut(ranking: Ranking, aim: Aim, rows: np.ndarray | slice, objects: int) -> float:
    """A short decimal between two scores, so that it cuts at the same place when printed, or under `>` for `>=`."""
    scores = ranking.scores[rows]
    if not len(scores):
        return 0.0
    if aim == "f1":
        merit = np.cumsum(ranking.true[rows]) / (np.arange(1, len(scores) + 1) + objects)
    else:
        merit = np.cumsum(np.where(ranking.surplus[rows], -1.0, 1.0))
    merit[:-1][scores[1:] == scores[:-1]] = -np.inf  # no cut parts equal scores
    last = int(merit.argmax())
    high = float(scores[last])
    low = float(scores[last + 1]) if last + 1 < len(scores) else high - abs(high) / 100
    middle = low / 2 + high / 2
    decimals = (round(middle, digits) for digits in range(1, 18))
    return next((each for each in decimals if low < each < high and abs(each - middle) < (high - low) / 4), high)


def operating_point(matches: Matches, cut: Cut | None = None) -> tuple[OperatingPoint, list[dict[str, Any]]]:
    """At one cut or one for each class, or else at that of the best F1: all classes together, and each alone."""
    ranking = rank(matches)
    if cut is None:
        cut = _best_cut(ranking, "f1", slice(None), ranking.objects.sum())
    cuts, images = np.broadcast_to(cut, len(matches.objects)), max(matches.objects.shape[1], 1)
    counts = tally(ranking, cuts[ranking.labels], by_class=True)
    of_classes, together = zip(cuts, counts.tolist(), strict=True), (cuts.min(), counts.sum(axis=0).tolist())
    figures = []
    for score, (found, true, duplicates, objects, miscounted) in (*of_classes, together):
        precision, recall = (true / each if each else None for each in (found, objects))
        f1 = 2 * true / max(found + objects, 1)
        point = OperatingPoint(float(score), precision, recall, f1, duplicates, miscounted / images)
        figures.append({**vars(point), "detections": found, "objects": objects})
    return point, figures[:-1]  # the last round was that of all classes together
