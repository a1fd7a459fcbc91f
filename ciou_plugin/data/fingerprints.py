"""Fingerprints, by which work folders and comparisons recognise their data."""

from __future__ import annotations

import hashlib

import msgspec
import numpy as np

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.objects import Objects
from ciou_plugin.progress import track

FINGERPRINT_MARK = "2:"  # its version


def fingerprint(dataset: Dataset) -> str:
    """A digest of the ids, the labels and the images' contents. Moving or copying the data set leaves it alone."""
    assert all(dataset.digests), "read the data set with check_images"
    objects = dataset.objects.fingerprinted or dataset.objects
    digest = _digest_labels(dataset, objects, objects.boxes, objects.areas)
    digest.update(b"".join(dataset.digests))
    if dataset.given_range:
        digest.update(str(dataset.given_range).encode())
    return FINGERPRINT_MARK + digest.hexdigest()


def _digest_labels(dataset: Dataset, objects: Objects, boxes: np.ndarray, areas: np.ndarray) -> hashlib._Hash:
    digest = hashlib.sha256(msgspec.json.encode([dataset.image_ids, dataset.classes, dataset.category_ids]))
    for column in (objects.image, objects.labels, boxes, areas, objects.crowd):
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
    """The fingerprint that release 0.1.0 stored."""
    digest = _digest_labels(dataset, dataset.objects, *np.hsplit(dataset.objects.stated, [4]))
    for image in track(dataset.images, "Reading images"):
        digest.update(image.path.read_bytes())
    return digest.hexdigest()
