"""Which detections are right at each IoU threshold, as hotcoco matches them."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.bootstrap import THRESHOLDS, Matches
from ciou_plugin.evaluation.metrics import ALL, evaluator
from ciou_plugin.evaluation.results import Results

EVERY_THRESHOLD = 2**THRESHOLDS - 1


def match(dataset: Dataset, results: Results, iou_type: IouType, sizes: Sequence[int] = (ALL,)) -> list[Matches]:
    """The matches for each of `sizes`, which are those of `coco.metrics`."""
    scorer = evaluator(dataset, results, iou_type)
    ranges, names = scorer.params.area_rng, scorer.params.area_rng_lbl
    matches = []
    collecting = gc.isenabled()
    gc.disable()  # hotcoco hands over millions of small lists, and collecting meanwhile doubles the time
    try:
        for size in sizes:  # one at a time, to hold fewer of them
            scorer.params.area_rng, scorer.params.area_rng_lbl = [ranges[size]], [names[size]]
            scorer.evaluate()
            matches.append(_gather([cell for cell in scorer.eval_imgs if cell], dataset))
    finally:
        if collecting:
            gc.enable()
    return matches


def _gather(cells: list[dict[str, Any]], dataset: Dataset) -> Matches:
    """A cell holds one class in one image."""

    def bits(key: str) -> np.ndarray:
        rows = (bytes(chain.from_iterable(cell[key][t] for cell in cells)) for t in range(THRESHOLDS))
        return np.sum([np.frombuffer(row, np.uint8).astype(np.int16) << t for t, row in enumerate(rows)], 0, np.int16)

    image, label = (np.array([cell[key] - 1 for cell in cells], np.int32) for key in ("image_id", "category_id"))
    objects = np.zeros((len(dataset.classes), len(dataset.image_ids)), np.int32)
    objects[label, image] = [cell["gtIgnore"].count(False) for cell in cells]

    counts = [len(cell["dtScores"]) for cell in cells]
    images, labels = np.repeat(image, counts), np.repeat(label, counts)
    scores = np.fromiter(chain.from_iterable(cell["dtScores"] for cell in cells), np.float64)
    ignored = bits("dtIgnore")
    hits = bits("dtMatched") & ~ignored
    order = np.lexsort((images, -scores, labels))
    order = order[ignored[order] != EVERY_THRESHOLD]
    starts = np.searchsorted(labels[order], np.arange(len(objects) + 1))
    return Matches(starts, images[order], scores[order], hits[order], ignored[order], objects)


class Mistakes(NamedTuple):
    """A run at the score cut that gives its best F1."""

    cut: float
    per_image: np.ndarray  # false detections plus missed objects, averaged over the IoU thresholds


def mistakes(matches: Matches) -> Mistakes:
    objects = matches.objects.sum(axis=0)
    if not len(matches.scores):
        return Mistakes(0.0, objects.astype(np.float64))
    share = np.array([bits.bit_count() / THRESHOLDS for bits in range(EVERY_THRESHOLD + 1)])
    order = np.argsort(-matches.scores, kind="stable")
    true, counted = share[matches.hits[order]], 1 - share[matches.ignored[order]]
    cut = matches.scores[order[np.argmax(true.cumsum() / (counted.cumsum() + objects.sum()))]]
    shown = matches.scores[order] >= cut
    return Mistakes(
        float(cut), objects + np.bincount(matches.images[order], shown * (counted - 2 * true), len(objects))
    )
