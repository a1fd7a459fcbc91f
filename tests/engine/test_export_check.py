"""What counts as the same detection."""

import numpy as np
import pytest
from hotcoco import mask as rle

from ciou_plugin.data.masks import as_text
from ciou_plugin.data.records import Detections
from ciou_plugin.engine.export_check import count_alike


def mask(columns, width=40):
    return as_text(rle.encode(np.asfortranarray(np.tile(np.arange(width) < columns, (40, 1)), np.uint8)))


def found(shift=0.0, score=0.5, label=1, masks=None, copies=1):
    boxes = np.tile(np.float32([0, 0, 30, 40]) + shift, (copies, 1))
    return Detections(boxes, np.full(copies, score), np.full(copies, label), masks)


def test_rounding_is_forgiven():
    assert count_alike(found(masks=[mask(30)]), found(0.1, 0.502, masks=[mask(29)])) == 1


@pytest.mark.parametrize(
    "other", [{"shift": 1}, {"shift": np.nan}, {"score": 0.44}, {"score": np.nan}, {"label": 0}, {"copies": 0}], ids=str
)
def test_another_box_is_not(other):
    assert count_alike(found(), found(**other)) == 0


@pytest.mark.parametrize("masks", [None, [mask(20)], [mask(30, width=41)]])
def test_another_mask_is_not(masks):
    assert count_alike(found(masks=[mask(30)]), found(masks=masks)) == 0


def test_a_box_is_the_partner_of_one_only():
    assert count_alike(found(copies=3), found()) == count_alike(found(), found(copies=3)) == 1
