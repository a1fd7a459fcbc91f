"""Fingerprints, by which work folders and comparisons recognise their data."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import msgspec
import numpy as np

from ciou_plugin.data import cache
from ciou_plugin.data.dataset import Dataset
from ciou_plugin.progress import track

FINGERPRINT_MARK = "2:"  # its version


def fingerprint(dataset: Dataset) -> str:
    """A digest of the ids, the labels and the images' contents. Moving or copying the data set leaves it alone."""
    digest = _digest_labels(dataset)
    digest.update(b"".join(dataset.digests(range(len(dataset.files)))))
    if dataset.given_range:
        digest.update(str(dataset.given_range).encode())
    return FINGERPRINT_MARK + digest.hexdigest()


def _digest_labels(dataset: Dataset) -> hashlib._Hash:
    objects = dataset.objects.with_repeats or dataset.objects
    boxes = objects.boxes + np.array([1, 1, 0, 0]) if dataset.origin else objects.boxes
    digest = hashlib.sha256(msgspec.json.encode([dataset.image_ids, dataset.classes, dataset.category_ids]))
    for column in (objects.image, objects.labels, boxes, objects.areas, objects.crowd):
        digest.update(column.astype("<f8").tobytes())
    for mask in objects.masks or ():
        digest.update(mask)
    return digest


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
        digest = _digest_labels(dataset)
        for image in track(dataset.images, len(dataset.images), "Reading images"):
            digest.update(image.path.read_bytes())
        cache.save(key, known := digest.hexdigest())
    return known
