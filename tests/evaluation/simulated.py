"""Detectors that exist only as their results, so that the truth about them is known."""

import json

import numpy as np

from ciou_plugin.data.records import Detections
from ciou_plugin.evaluation.bootstrap import class_scores, resample_counts
from ciou_plugin.evaluation.interval import difference, holm, next_seed_count, seeds_needed
from ciou_plugin.evaluation.matches import THRESHOLDS, Matches
from ciou_plugin.evaluation.results import collect, write_results

IMAGES, OBJECTS, CLASSES = 60, 4, 2


def noisy_detections(dataset, seed, noise, masks=False):
    """Each object three times, displaced by `noise` of its size. Scores are rounded, so that some tie."""
    rng, objects, found = np.random.default_rng(seed), dataset.objects, []
    for image in range(len(dataset.image_ids)):
        rows = np.repeat(np.flatnonzero(objects.image == image), 3)
        xy, size = objects.boxes[rows, :2], objects.boxes[rows, 2:]
        boxes = np.hstack([xy, xy + size]) + rng.normal(0, noise, (len(rows), 4)) * np.tile(size, 2)
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
        shapes = [json.loads(bytes(objects.masks[row])) for row in rows] if masks else None
        found.append(Detections(boxes, rng.random(len(rows)).round(2), objects.labels[rows], shapes))
    return found


def results_file(path, dataset, seed, noise, masks=False):
    write_results(collect(dataset, noisy_detections(dataset, seed, noise, masks)), path)
    return path


def _run(rng, quality):
    """One detection for each object, whose overlap and score follow its `quality`, and as many false ones."""
    images = np.tile(np.repeat(np.arange(IMAGES, dtype=np.int32), OBJECTS), 2)
    passed = np.clip(np.round(5 + 2.5 * quality), 0, THRESHOLDS).astype(int).ravel()
    hits = np.concatenate([2**passed - 1, 0 * passed]).astype(np.int16)
    scores = np.concatenate([quality.ravel() + 1, -np.ones(passed.size)]) + rng.normal(size=len(hits))
    labels = np.arange(len(hits)) % CLASSES
    order = np.lexsort((-scores, labels))
    starts = np.searchsorted(labels[order], np.arange(CLASSES + 1))
    objects = np.full((CLASSES, IMAGES), OBJECTS // CLASSES, np.int32)
    return Matches(starts, images[order], scores[order], hits[order], 0 * hits, objects, 0 * hits, hits > 0, 100)


def simulated_rows(rng, seeds, between_seeds, between_images, planted, resamples=100, precision=None):
    """A baseline and methods that equal it but for `planted`, on new seeds and new images, and their differences.

    Each method has its own good and bad images. With a `precision`, seeds are added as `ciou compare` adds them.
    """
    counts = resample_counts(IMAGES, resamples, seed=rng.integers(2**31))
    ease = rng.normal(size=(IMAGES, 1)) * 0.5 + rng.normal(size=(IMAGES, OBJECTS)) * 0.5
    methods, rows = {}, [[] for _ in range(1 + len(planted))]
    while len(rows[0]) < seeds:
        for at, (shift, row) in enumerate(zip((0.0, *planted), rows, strict=True)):
            if not row:
                methods[at] = ease + shift + between_images * rng.normal(size=(IMAGES, 1))
            while len(row) < seeds:
                run = methods[at] + between_seeds * rng.normal() + 0.3 * rng.normal(size=ease.shape)
                row.append(class_scores(_run(rng, run), counts)["AP"].mean(axis=1))
        found = [difference(np.stack(rows[0]), np.stack(row), IMAGES, bool(precision)) for row in rows[1:]]
        if precision:
            seeds = next_seed_count(seeds, seeds_needed(found, seeds, precision), 50)
    return holm(found)
