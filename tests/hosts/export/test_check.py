"""What counts as the same detection, and how many must be."""

import numpy as np
import pytest
from hotcoco import mask as rle

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from ciou_plugin.data.masks import as_text
from ciou_plugin.data.records import Detections
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.export.check import compare, count_alike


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


def scene(alike, others=0):
    """Boxes that are far apart, of which the last `others` have another label."""
    corners = np.float32(100 * np.arange(alike + others))[:, None] + np.float32([0, 0, 30, 40])
    return Detections(corners, np.full(alike + others, 0.5), np.repeat([0, 1], [alike, others]))


def agreement(*scenes):
    images = [np.zeros((4, 6, 3))] * len(scenes)
    return compare([scene(sum(each)) for each in scenes], [scene(*each) for each in scenes], images, 0.1)


def test_a_few_boxes_may_differ():
    assert agreement((17, 3), (20, 0), (0, 2)) == (3, 42, 37, 0.1)


def test_small_faults_in_every_image_add_up_to_a_refusal():
    with pytest.raises(UserError, match="only 48 of 60 detections in 3 images"):
        agreement(*[(16, 4)] * 3)


def test_one_wrong_image_is_not_hidden_by_the_others():
    with pytest.raises(UserError, match="only 10 of 20 detections in an image of 6 x 4"):
        agreement((100, 0), (10, 10))
