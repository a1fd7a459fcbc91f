"""Each family's exported file finds what MMDetection finds."""

import pytest

from ciou_plugin.mmdet.engine.export import traceable
from tests.engine.exports import assert_matches
from tests.mmdet.exportable import OURS, prepared, small

pytest.importorskip("onnxruntime")
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "swap"),
    [
        *[(name, OURS) for name in ("atss", "gfl", "mask_rcnn", "retinanet", "fcos", "rtmdet")],
        ("faster_rcnn", None),
        *[pytest.param(name, OURS, marks=SLOW) for name in ("cascade_mask_rcnn", "faster_rcnn", "fsaf", "ssd")],
        *[pytest.param(name, OURS, marks=SLOW) for name in ("yolov3", "yolox")],
        *[pytest.param(name, None, marks=SLOW) for name in ("retinanet", "mask_rcnn", "yolox")],
    ],
    ids=lambda value: value if isinstance(value, str) else "ours" if value else "stock",
)
def test_exported_detector_finds_what_the_host_finds(name, swap, tmp_path):
    cfg = small(name, swap)
    model, host, images = prepared(cfg, tmp_path)
    assert_matches(host, traceable(cfg, model), images)
