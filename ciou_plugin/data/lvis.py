"""What an LVIS file says beside its objects. Its rules of scoring need that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ciou_plugin.data.formats import coco


class Federated(NamedTuple):
    """The arrays have a row [image's position, label] for each case."""

    negative: np.ndarray  # the class is known to be absent from the image
    not_exhaustive: np.ndarray  # not every object of the class is labelled in the image
    frequency: tuple[str, ...]  # for each class: "r", "c", "f", or "" where the file does not say

    def relabelled(self, labels: np.ndarray, count: int) -> Federated:
        """`labels` holds each class's place among `count` new ones, or -1."""
        pairs = [np.column_stack([each[:, 0], labels[each[:, 1]]]) for each in (self.negative, self.not_exhaustive)]
        negative, not_exhaustive = (each[each[:, 1] >= 0] for each in pairs)
        frequency = dict(zip(labels.tolist(), self.frequency, strict=True))
        return Federated(negative, not_exhaustive, tuple(frequency.get(label, "") for label in range(count)))


def read_federated(
    images: list[coco.ImageRecord], categories: list[coco.CategoryRecord], ids: Sequence[coco.Id | None]
) -> Federated | None:
    """None unless the file is LVIS's. `ids` holds each class's category id."""
    if all(record.neg_category_ids is None for record in images):
        return None
    labels = {id_: label for label, id_ in enumerate(ids) if id_ is not None}

    def pairs(field: str) -> np.ndarray:
        lists = [getattr(record, field) or () for record in images]
        found = coco.look_up([id_ for each in lists for id_ in each], labels)
        return np.column_stack([np.repeat(np.arange(len(lists)), list(map(len, lists))), found])[found >= 0]

    stated = {record.id: record.frequency for record in categories if record.frequency in ("r", "c", "f")}
    frequency = tuple("" if id_ is None else stated.get(id_, "") for id_ in ids)
    return Federated(pairs("neg_category_ids"), pairs("not_exhaustive_category_ids"), frequency)
