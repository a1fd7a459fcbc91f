"""Each family's exported file finds what Detectron2 finds."""

import pytest

from ciou_plugin.detectron2.engine.export import traceable
from ciou_plugin.detectron2.engine.predict import Detectron2Predictor
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.swap import Swap
from tests.detectron2 import models
from tests.engine.exports import CLASSES, GREY, assert_matches, enliven, pictures, silence_blank

pytest.importorskip("onnxruntime")
OURS, STOCK, SLOW = Swap(nms="ours"), Swap(), pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "swap"),
    [
        ("retinanet", OURS),
        ("mask_rcnn", OURS),
        ("faster_rcnn", STOCK),
        *[pytest.param(name, OURS, marks=SLOW) for name in ("cascade_rcnn", "faster_rcnn", "faster_rcnn_c4", "fcos")],
        *[pytest.param(name, STOCK, marks=SLOW) for name in ("retinanet", "cascade_rcnn")],
    ],
    ids=lambda value: value if isinstance(value, str) else "ours" if value.nms else "stock",
)
def test_exported_detector_finds_what_the_host_finds(name, swap, tmp_path):
    longest = "dataloader.test.mapper.augmentations.0.max_size" if name == "fcos" else "INPUT.MAX_SIZE_TEST"
    more = ("MODEL.RPN.NMS_THRESH=0.5", "MODEL.RPN.POST_NMS_TOPK_TEST=100") * ("rcnn" in name)
    config, model, images = (
        models.config(name, swap, f"{longest}=180"),
        models.model(name, swap, *more),
        pictures(tmp_path),
    )
    model.pixel_mean.fill_(GREY)
    host = Detectron2Predictor(config, model, CLASSES)
    enliven(model, host, images[2])

    def set_threshold(threshold):
        for part in model.modules():
            if hasattr(part, "test_score_thresh"):
                part.test_score_thresh = threshold

    silence_blank(host, images[0], set_threshold)
    assert_matches(host, traceable(config, model), images)


@pytest.mark.parametrize(
    ("name", "swap", "cap"), [("retinanet", STOCK, -1), ("retinanet", OURS, None), ("faster_rcnn", STOCK, None)]
)
def test_a_negative_cap_means_what_it_does_in_the_host(name, swap, cap):
    """A stock one-stage detector slices by it, and so drops its last detection. The others take it for no cap."""
    option = "TEST.DETECTIONS_PER_IMAGE=-1"
    assert traceable(models.config(name, swap, option), models.model(name, swap, option)).final.cap == cap


@pytest.mark.parametrize(
    ("name", "option", "reason"),
    [
        ("keypoint_rcnn", "SEED=0", "no output for keypoints"),
        ("faster_rcnn", "TEST.AUG.ENABLED=True", "test-time augmentation"),
        ("faster_rcnn", "MODEL.ROI_BOX_HEAD.POOLER_TYPE=ROIPool", "other means than ROIAlign"),
        ("retinanet", "INPUT.FORMAT=YUV-BT.601", "reads images as 'YUV-BT.601'"),
        ("fcos", "dataloader.test.mapper.augmentations.0.interp=3", "not bilinear"),
    ],
)
def test_what_has_no_graph_is_refused_by_name(name, option, reason):
    with pytest.raises(UserError, match=reason):
        traceable(models.config(name, STOCK, option), models.model(name, STOCK, option))
