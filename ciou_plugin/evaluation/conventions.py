"""Telling from the ground truth how another program's results were meant.

A sound detector may be as weak as it likes, so poor boxes are never held against a file. What counts is that the same
numbers, read in another way, fit the objects far better, and better than chance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.evaluation.overlaps import LOWEST_IOU, Pairs, box_pairs, place_in_run

MOST_IMAGES, MOST_DETECTIONS = 300, 1000  # in the sample that is judged
ENOUGH_TO_FIT = 20  # detections, for a reading that is estimated from them
Convert = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]  # two pairs of numbers -> corner, extent
FORMS: dict[str, Convert] = {
    "[x, y, width, height]": lambda first, second: (first, second),
    "[x1, y1, x2, y2]": lambda first, second: (first, second - first),
    "[centre x, centre y, width, height]": lambda first, second: (first - second / 2, second),
    "[y1, x1, y2, x2]": lambda first, second: (first[:, ::-1], (second - first)[:, ::-1]),
    "[y, x, height, width]": lambda first, second: (first[:, ::-1], second[:, ::-1]),
    "[x, y, width, height] with negative sizes": lambda first, second: (first + np.minimum(second, 0), np.abs(second)),
}
UNITS = {"": None, " in percent of their images": 100, " in thousandths of their images": 1000}


@dataclass(frozen=True, eq=False)
class Reading:
    """Detections as one might take them: `image` holds positions in the data set, and `boxes` is COCO's form."""

    dataset: Dataset
    image: np.ndarray
    boxes: np.ndarray

    @cached_property
    def pairs(self) -> Pairs:
        """With objects of any class."""
        objects = self.dataset.objects
        rows = np.flatnonzero(np.isin(objects.image, self.image) & ~objects.crowd)
        pairs = box_pairs(self.image, self.boxes, objects.image[rows], objects.boxes[rows], objects.crowd[rows])
        return pairs._replace(objects=rows[pairs.objects])

    @cached_property
    def fit(self) -> np.ndarray:
        """For each detection, from 0 at an IoU of 0.5 or less with every object, to 1 where it equals one."""
        pairs, fit = self.pairs, np.zeros(len(self.image))
        np.maximum.at(fit, pairs.detections, (pairs.iou - LOWEST_IOU) / (1 - LOWEST_IOU))
        return fit

    def beats(self, other: Reading) -> bool:
        """Whether this is beyond doubt the better reading of the same detections."""
        if len(self.fit) < 2 or self.fit.sum() <= 1.5 * other.fit.sum():
            return False
        gains = self.fit - other.fit
        if np.median(gains) >= 0.7:  # near-perfect boxes speak for themselves, however few
            return True
        if gains.sum() < 3 * np.linalg.norm(gains):
            return False
        images, position = np.unique(self.image, return_inverse=True)
        if len(images) == 1:
            return bool(self.fit.mean() >= 0.25)
        on_other_images = Reading(self.dataset, np.roll(images, len(images) // 2)[position], self.boxes)
        return bool(self.fit.mean() >= 0.5 or self.fit.sum() > 2 * on_other_images.fit.sum())


def surest(dataset: Dataset, image: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The rows of the best detections in images spread over the file, as many in each as it has objects."""
    present = np.flatnonzero(np.bincount(image))
    rows = np.flatnonzero(np.isin(image, present[:: len(present) // MOST_IMAGES + 1]))
    rows = rows[np.lexsort((-scores[rows], image[rows]))]
    objects = np.bincount(dataset.objects.image, minlength=len(dataset.image_ids))
    rows = rows[place_in_run(image[rows]) < np.maximum(objects[image[rows]], 1)]
    return rows[np.argsort(-scores[rows], kind="stable")[:MOST_DETECTIONS]]


def other_readings(given: Reading) -> Iterator[tuple[str, Reading]]:
    """The same numbers in each other convention, with its name."""
    sizes = np.tile(given.dataset.sizes[given.image], 2)
    for unit, whole in UNITS.items():
        if whole and np.mean(given.boxes.max(axis=1) > 1.1 * whole) > 0.1:
            continue
        for form, convert in FORMS.items():
            boxes = np.hstack(convert(given.boxes[:, :2], given.boxes[:, 2:]))
            if whole or not np.array_equal(boxes, given.boxes):
                yield form + unit, Reading(given.dataset, given.image, boxes * sizes / whole if whole else boxes)


def _resized(given: Reading) -> Iterator[Reading]:
    """Scaled back from one longer side, and from one width and height. Pairs of boxes in an image vote on those."""
    objects = given.dataset.objects
    rows = np.flatnonzero(np.isin(objects.image, given.image[:MOST_IMAGES]))
    detection, other = np.nonzero(given.image[:MOST_IMAGES, None] == objects.image[rows])
    found, truth = given.boxes[detection], objects.boxes[rows[other]]
    sizes = np.maximum(given.dataset.sizes[given.image], 1)
    with np.errstate(all="ignore"):
        scales = np.log((found[:, :2] + found[:, 2:]) / (truth[:, :2] + truth[:, 2:]))
        alike = (np.abs(np.log(found[:, 2:] / truth[:, 2:]) - scales) < 0.15).all(axis=1)
    for sides in (sizes.max(axis=1, keepdims=True), sizes) if alike.any() else ():
        votes = scales[alike] + np.log(sides[detection[alike]])
        _, bins, counts = np.unique((votes / 0.05).round(), axis=0, return_inverse=True, return_counts=True)
        factors = sides / np.exp(np.median(votes[bins.ravel() == counts.argmax()], axis=0))
        if np.median(np.abs(np.log(factors)).max(axis=1)) > 0.1:
            yield Reading(given.dataset, given.image, given.boxes * np.tile(factors, 2))


def exchanged_classes(given: Reading, labels: np.ndarray) -> tuple[int, int] | None:
    """A label and the class that it stands for, where two or more labels each stand clearly for another class.

    A weak detector gives one label to many classes, or many labels to one. It does not exchange them.
    """
    said, true = labels[given.pairs.detections], given.dataset.objects.labels[given.pairs.objects]
    meant = {}
    for label in np.unique(said).tolist():
        votes = np.bincount(true[said == label])
        if votes.max() >= max(ENOUGH_TO_FIT / 2, 0.8 * votes.sum()):
            meant[label] = int(votes.argmax())
    moved = [(label, other) for label, other in meant.items() if label != other]
    return moved[0] if len(moved) > 1 and len(set(meant.values())) == len(meant) else None


def convention_that_fits(given: Reading, others: list[Reading]) -> str | None:
    """The convention in which the boxes clearly were meant, on the images of `given` or on those of `others`."""
    if not len(given.fit) or given.fit.mean() > 2 / 3:  # nothing can beat it
        return None
    better = [(name, each) for start in (given, *others) for name, each in other_readings(start) if each.beats(given)]
    if better:
        return max(better, key=lambda pair: pair[1].fit.sum())[0]
    if len(given.fit) >= ENOUGH_TO_FIT and any(each.beats(given) for each in _resized(given)):
        return "those of resized images, such as the network's input"
    return None
