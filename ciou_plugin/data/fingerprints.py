"""Fingerprints, by which work folders and comparisons recognise their data."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import msgspec

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.objects import Objects
from ciou_plugin.progress import track

FINGERPRINT_MARK = "2:"  # its version


def fingerprint(dataset: Dataset) -> str:
    """A digest of the ids, the labels and the images' contents. Moving or copying the data set leaves it alone."""
    assert all(dataset.digests), "read the data set with check_images"
    objects = dataset.objects.fingerprinted or dataset.objects
    given_range = str(dataset.given_range or "").encode()
    return FINGERPRINT_MARK + _digest(dataset, objects, [*dataset.digests, given_range])


def _digest(dataset: Dataset, objects: Objects, images: Iterable[bytes]) -> str:
    digest = hashlib.sha256(msgspec.json.encode([dataset.image_ids, dataset.classes, dataset.category_ids]))
    for column in (objects.image, objects.labels, objects.boxes, objects.areas, objects.crowd):
        digest.update(column.astype("<f8").tobytes())
    for data in chain(objects.masks or (), images):
        digest.update(data)
    return digest.hexdigest()


def fingerprint_matches(stored: str, *datasets: Dataset) -> bool:
    """Whether `stored` holds the fingerprints of these data sets, with spaces between them, in either version."""
    values = stored.split()
    return len(values) == len(datasets) and all(
        value == (fingerprint if value.startswith(FINGERPRINT_MARK) else first_version)(dataset)
        for value, dataset in zip(values, datasets, strict=True)
    )


def first_version(dataset: Dataset) -> str:
    """The fingerprint that release 0.1.0 stored."""
    stated = dataset.objects.stated
    files = (image.path.read_bytes() for image in track(dataset.images, "Reading images"))
    return _digest(dataset, replace(dataset.objects, boxes=stated[:, :4], areas=stated[:, 4]), files)
