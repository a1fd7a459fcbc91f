"""Recognising data by a fingerprint that a work folder or a comparison has stored."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ciou_plugin.data import cache
from ciou_plugin.data.dataset import FINGERPRINT_MARK, Dataset, digest_labels, fingerprint
from ciou_plugin.progress import track


def fingerprint_matches(stored: str, *datasets: Dataset) -> bool:
    """Whether `stored` holds the fingerprints of these data sets, with spaces between them, in either version."""
    values = stored.split()
    return len(values) == len(datasets) and all(
        value == (fingerprint if value.startswith(FINGERPRINT_MARK) else first_version)(dataset)
        for value, dataset in zip(values, datasets, strict=True)
    )


def first_version(dataset: Dataset) -> str:
    """The fingerprint that release 0.1.0 stored. It takes a reading of its own, so it is kept in the cache."""
    if (stated := dataset.objects.stated) is not None:
        values = np.where(np.isnan(stated), np.column_stack([dataset.objects.boxes, dataset.objects.areas]), stated)
        dataset = replace(dataset, objects=replace(dataset.objects, boxes=values[:, :4], areas=values[:, 4]))
    key = fingerprint(dataset)
    if (known := cache.load(key, str)) is None:
        digest = digest_labels(dataset)
        for image in track(dataset.images, len(dataset.images), "Reading images"):
            digest.update(image.path.read_bytes())
        cache.save(key, known := digest.hexdigest())
    return known
