"""COCO's AP and AR, and the operating point, of one set of detections."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from hotcoco.metrics import average_precision

from ciou_plugin.data.dataset import COCO_CAP
from ciou_plugin.data.records import IouType
from ciou_plugin.evaluation.matches import AT_50, AT_75, SHARE_OF_THRESHOLDS, SIZES, THRESHOLDS, Matches, match
from ciou_plugin.evaluation.operating_point import Cut, OperatingPoint, operating_point
from ciou_plugin.evaluation.results import Results


@dataclass(frozen=True)
class Scores:
    """Fractions between 0 and 1, or None where there is no object to find.

    AR1, AR10 and AR100 are always COCO's. The others count up to `max_dets` detections, and where that is not
    100, one more AR is named after it, such as AR400.
    """

    summary: dict[str, float | None]  # AP, AP50, AP75, APs, APm, APl, AR1, AR10, AR100, ARs, ARm, ARl
    per_class: dict[str, dict[str, Any]]  # AP, AP50, AP75, AR100, the operating point, and the detections and objects
    operating_point: OperatingPoint
    max_dets: int
    images: int
    images_without_detections: int
    lvis: bool = False  # then the summary also has APr, APc and APf, for rare, common and frequent classes


def rules_in_words(cap: int, lvis: bool) -> str:
    if lvis:
        return f"Scored by LVIS's rules, with up to {cap:,} detections in each image."
    whose = "as in COCO" if cap == COCO_CAP else f"where COCO's rule is {COCO_CAP}"
    return f"Up to {cap:,} detections of a class count in each image, {whose}."


def scores_as_json(scores: Mapping[IouType, Scores]) -> dict[str, Any]:
    """What `--json` prints, and what a work folder's metrics hold."""
    first = next(iter(scores.values()))
    return {
        **{iou_type: each.summary for iou_type, each in scores.items()},
        "per_class": {iou_type: each.per_class for iou_type, each in scores.items()},
        "operating_point": {iou_type: asdict(each.operating_point) for iou_type, each in scores.items()},
        "rules": "LVIS" if first.lvis else "COCO",
        "max_dets": first.max_dets,
        "images": first.images,
        "images_without_detections": first.images_without_detections,
    }


def evaluate(
    results: Results, iou_type: IouType, *, score_threshold: Cut | None = None, matched: list[Matches] | None = None
) -> Scores:
    """By default the operating point is that of the best F1.

    A caller that has the matches by size already gives them as `matched`.
    """
    whole, *of_sizes = matched or match(results, iou_type, by_size=True)
    dataset, cap = results.dataset, whole.max_dets
    [uncapped] = [whole] if cap >= COCO_CAP else match(results, iou_type, max_dets=COCO_CAP)
    ap = _precisions(whole)
    by_class = {
        "AP": ap.mean(axis=1),
        "AP50": ap[:, AT_50],
        "AP75": ap[:, AT_75],
        **{f"AP{size}": _precisions(each).mean(axis=1) for size, each in zip(SIZES, of_sizes, strict=True)},
        **{f"AR{most}": _recalls(uncapped, most) for most in (1, 10, COCO_CAP)},
        f"AR{cap}": _recalls(whole, cap),
        **{f"AR{size}": _recalls(each, cap) for size, each in zip(SIZES, of_sizes, strict=True)},
    }
    if dataset.federated:
        frequency = np.array(dataset.federated.frequency)
        by_class |= {f"AP{letter}": by_class["AP"][frequency == letter] for letter in "rcf"}
    shown = ("AP", "AP50", "AP75", "AR100", f"AR{cap}")
    point, at_cut = operating_point(whole, score_threshold)
    return Scores(
        summary={name: None if np.isnan(each).all() else float(np.nanmean(each)) for name, each in by_class.items()},
        per_class={
            name: {key: None if math.isnan(value := float(by_class[key][label])) else value for key in shown}
            | at_cut[label]
            for label, name in enumerate(dataset.classes)
        },
        operating_point=point,
        max_dets=cap,
        images=len(dataset.image_ids),
        images_without_detections=len(dataset.image_ids) - int(np.count_nonzero(np.bincount(results.image))),
        lvis=dataset.federated is not None,
    )


def _precisions(matches: Matches) -> np.ndarray:
    """AP as classes x IoU thresholds, NaN for a class with no objects."""
    objects = matches.objects.sum(axis=1)
    values = np.full((len(objects), THRESHOLDS), np.nan)
    for label in np.flatnonzero(objects):
        rows = slice(matches.starts[label], matches.starts[label + 1])
        for at in range(THRESHOLDS):
            hits, ignored = matches.hits[rows] & 2**at > 0, matches.ignored[rows] & 2**at > 0
            values[label, at] = average_precision(matches.scores[rows], hits, int(objects[label]), ignored)
    return values


def _recalls(matches: Matches, most: int) -> np.ndarray:
    """AR for each class, from the `most` best detections of that class in each image."""
    objects = matches.objects.sum(axis=1)
    rows = np.flatnonzero((matches.hits != 0) & (matches.ranks < most))
    found = SHARE_OF_THRESHOLDS[matches.hits[rows]]
    labels = np.searchsorted(matches.starts, rows, "right") - 1
    return np.bincount(labels, found, len(objects)) / np.where(objects > 0, objects, np.nan)
