"""COCO's AP and AR on resampled images.

Detections are matched to objects once. A resample is then only a count for each image, so scoring it is one
pass over the sorted matches. hotcoco's own bootstrap serves a single pair of runs and does not give its
resamples' values, which an interval over several seeds needs.

`metrics.py` scores the data set itself without these kernels, so that `ciou eval` need not load Numba.
"""

from collections.abc import Sequence

import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.evaluation.matches import THRESHOLDS, Matches
from ciou_plugin.jit import cached_njit

RESAMPLES = 500  # they estimate only a variance: this many leave an error of 3% in an interval's width
RECALLS = np.linspace(0, 1, 101)
AP_AT_EACH_IOU = tuple(f"AP{50 + 5 * at}" for at in range(THRESHOLDS))


def resample_counts(images: int, resamples: int = RESAMPLES, seed: int = 0) -> np.ndarray:
    """How often each image is in each resample. Row 0 is the data set itself. Runs that share these are paired."""
    drawn = np.random.default_rng(seed).multinomial(images, np.full(images, 1 / images), size=resamples)
    return np.vstack([np.ones(images), drawn]).astype(np.int32)


def resample_dataset(dataset: Dataset) -> np.ndarray:
    """The same for a data set, whose groups of images, such as the frames of one video, are drawn whole."""
    return np.ascontiguousarray(resample_counts(dataset.group_count)[:, dataset.groups])


def units(dataset: Dataset, matches: Matches, label: int | None = None) -> int:
    """How many independent images or groups hold an object that is scored, of any class or of one."""
    holding = matches.objects.any(axis=0) if label is None else matches.objects[label] > 0
    return len(np.unique(dataset.groups[holding]))


@cached_njit
def _class_curves(matches: Matches, label: int, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A class's precision at each threshold and recall level, and its recall at each threshold. NaN with no objects."""
    precision = np.zeros((THRESHOLDS, len(RECALLS)))
    true = np.zeros(THRESHOLDS)
    objects = (counts * matches.objects[label]).sum()
    if objects == 0:
        return precision + np.nan, true + np.nan

    seen = 0
    skipped = np.zeros(THRESHOLDS)
    level = np.zeros(THRESHOLDS, np.int64)
    for row in range(matches.starts[label], matches.starts[label + 1]):
        count, hits, ignored = counts[matches.images[row]], matches.hits[row], matches.ignored[row]
        seen += count
        if hits | ignored == 0 or count == 0:
            continue
        for t in range(THRESHOLDS):
            if ignored >> t & 1:
                skipped[t] += count
            elif hits >> t & 1:
                true[t] += count
                while level[t] + 1 < len(RECALLS) and RECALLS[level[t] + 1] <= true[t] / objects:
                    level[t] += 1
                precision[t, level[t]] = max(precision[t, level[t]], true[t] / (seen - skipped[t]))
    for t in range(THRESHOLDS):  # COCO takes the best precision at this recall or any higher
        for below in range(level[t] - 1, -1, -1):
            precision[t, below] = max(precision[t, below], precision[t, below + 1])
    return precision, true / objects


@cached_njit
def _score(matches: Matches, counts: np.ndarray) -> np.ndarray:
    values = np.empty((THRESHOLDS + 1, len(counts), len(matches.objects)))
    for label in range(len(matches.objects)):
        for sample in range(len(counts)):
            precision, recall = _class_curves(matches, label, counts[sample])
            values[:-1, sample, label] = precision.sum(axis=1) / len(RECALLS)
            values[-1, sample, label] = recall.mean()
    return values


def class_scores(matches: Matches, counts: np.ndarray, at_ious: Sequence[str] = ("AP75",)) -> dict[str, np.ndarray]:
    """AP, those of `at_ious` and the AR at the cap, such as AR100, as resamples x classes. NaN with no object."""
    values = _score(matches, counts)
    by_iou = {name: values[AP_AT_EACH_IOU.index(name)] for name in at_ious}
    return {"AP": values[:-1].mean(axis=0), **by_iou, f"AR{matches.max_dets}": values[-1]}


def mean_of_classes(values: np.ndarray) -> np.ndarray:
    """The mean along the last axis, of those classes that have objects."""
    return np.ma.masked_invalid(values).mean(axis=-1).filled(np.nan)


def precision_curves(matches: Matches) -> np.ndarray:
    """Precision at each IoU threshold and each of `RECALLS`, averaged over classes."""
    once = np.ones(matches.objects.shape[1], np.int32)
    curves = [_class_curves(matches, label, once)[0] for label in range(len(matches.objects))]
    return mean_of_classes(np.stack(curves, axis=-1))
