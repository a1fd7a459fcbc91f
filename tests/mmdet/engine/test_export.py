"""Each family's exported file finds what MMDetection finds."""

import numpy as np
import PIL.Image
import pytest
import torch
from mmcv.transforms import Compose

from ciou_plugin import load_config

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from ciou_plugin.data.pixels import read_pixels
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.export.predictor import OnnxPredictor
from ciou_plugin.hosts.export.tracing import to_onnx
from ciou_plugin.mmdet.engine import export
from tests.engine.exports import CLASSES, assert_matches, assert_same, pictures
from tests.mmdet import shrunken
from tests.mmdet.exportable import OURS, prepared, small

SLOW = pytest.mark.slow


def traceable(cfg, model):
    config = load_config("mmdet/small_ciou").copy()
    config.cfg = cfg
    return export.traceable(config, model)


@pytest.mark.parametrize(
    ("name", "swap"),
    [
        *[(name, OURS) for name in ("atss", "gfl", "mask_rcnn", "retinanet", "fcos", "rtmdet")],
        ("faster_rcnn", None),
        *[pytest.param(name, OURS, marks=SLOW) for name in ("cascade_mask_rcnn", "faster_rcnn", "fsaf", "ssd")],
        *[pytest.param(name, OURS, marks=SLOW) for name in ("yolov3", "yolox")],
        *[pytest.param(name, None, marks=SLOW) for name in ("retinanet", "mask_rcnn")],
    ],
    ids=lambda value: value if isinstance(value, str) else "ours" if value else "stock",
)
def test_exported_detector_finds_what_the_host_finds(name, swap, tmp_path):
    cfg = small(name, swap)
    model, host, images = prepared(cfg, tmp_path)
    assert_matches(host, traceable(cfg, model), images)


@SLOW
def test_rcnn_on_yoloxs_backbone_is_exported_though_its_first_layer_is_replaced(tmp_path):
    cfg = small("faster_rcnn")
    scales = dict(deepen_factor=0.1, widen_factor=0.125, out_indices=(1, 2, 3, 4))
    cfg.model.backbone = dict(type="CSPDarknet", act_cfg=dict(type="ReLU"), **scales)
    cfg.model.neck.in_channels = [16, 32, 64, 128]
    model, host, images = prepared(cfg, tmp_path)
    assert_matches(host, traceable(cfg, model), images)


def with_steps(cfg, *steps, **loading):
    pipeline = [dict(type="LoadImageFromFile", **loading), *steps, dict(type="PackDetInputs")]
    cfg.test_dataloader.dataset.pipeline = pipeline
    return cfg


KEEPING = dict(type="Resize", scale=(150, 100), keep_ratio=True)


@pytest.mark.parametrize(
    ("steps", "loading"),
    [
        ([dict(type="Pad", pad_to_square=True, pad_val=dict(img=(9, 99, 199))), KEEPING], {}),
        ([KEEPING | dict(backend="pillow"), dict(type="Pad", size_divisor=48, pad_val=dict(img=114.0))], {}),
        ([dict(type="Resize", scale=(120, 70)), dict(type="Pad", size=(130, 90), pad_val=7)], {"to_float32": True}),
        ([dict(type="Resize", scale_factor=(0.7, 0.9), keep_ratio=True)], {}),
        ([dict(type="Resize", scale_factor=0.5)], {}),
    ],
)
def test_network_gets_the_hosts_input(steps, loading, tmp_path):
    cfg = with_steps(small("retinanet"), *steps, **loading)
    cfg.model.data_preprocessor.pad_value = 3
    model, pipeline = shrunken.build(cfg), Compose(cfg.test_dataloader.dataset.pipeline)
    preparation = traceable(cfg, model).preparation
    for image in pictures(tmp_path)[1:]:
        item = pipeline({"img_path": str(image.path)})
        right, sample = model.data_preprocessor({"inputs": [item["inputs"]]})["inputs"][0], item["data_samples"]
        resized, scale = preparation.resized(torch.from_numpy(read_pixels(image.path)).permute(2, 0, 1)[None].float())
        [inputs] = preparation.normalised(resized)
        assert inputs.shape == right.shape and ((inputs - right) * preparation.std).abs().max() < 1.01
        assert (*resized.shape[2:], *scale.flip(0)) == pytest.approx((*sample.img_shape, *sample.scale_factor))


@pytest.mark.parametrize(
    "steps",
    [[], [dict(type="Resize", scale=(64, 48)), dict(type="Resize", scale=(128, 96))]],
    ids=["no resize", "two resizes"],
)
def test_boxes_are_in_the_images_pixels_after_any_number_of_resizes(steps, tmp_path):
    cfg = with_steps(small("retinanet", OURS), *steps)
    model, host, images = prepared(cfg, tmp_path)
    exported = OnnxPredictor(to_onnx(traceable(cfg, model), {"classes": CLASSES}))
    image = np.array(PIL.Image.open(images[2].path).resize((64, 48))) // 16 * 16  # so that no step rounds
    image = image.repeat(4, 0).repeat(8, 1)
    [right], [found] = host.predict([image]), exported.predict([image])
    assert_same([right], [found])
    assert (found.boxes[:, 2:].max(0) > (400, 150)).all() and (found.boxes[:, 2:] < (512.1, 192.1)).all()


@SLOW
def test_settings_of_the_plain_nms_hold(tmp_path):
    cfg = small("retinanet")
    cfg.model.test_cfg.nms.update(class_agnostic=True, max_num=30, score_threshold=0.02)
    cfg.model.test_cfg.update(min_bbox_size=12, max_per_img=-1)
    model, host, images = prepared(cfg, tmp_path)
    assert_matches(host, traceable(cfg, model), images)


@SLOW
def test_image_with_no_proposals_has_no_detections(tmp_path):
    cfg = small("mask_rcnn", OURS)
    cfg.model.test_cfg.rpn.min_bbox_size = 1000
    exported = OnnxPredictor(to_onnx(traceable(cfg, shrunken.build(cfg)), {"classes": CLASSES}))
    assert [(found.boxes.shape, found.rles) for found in exported.predict(pictures(tmp_path)[:2])] == [((0, 4), [])] * 2


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("retinanet", {"model.test_cfg.nms.type": "soft_nms"}, "its NMS is 'soft_nms'.*`adapt`"),
        ("retinanet", {"model.test_cfg.nms.offset": 1}, "its NMS sets offset"),
        ("retinanet", {"test_dataloader.dataset.pipeline.0.color_type": "grayscale"}, "as 'grayscale'"),
        ("retinanet", {"test_dataloader.dataset.pipeline.1.interpolation": "area"}, "area Resize"),
        ("retinanet", {"test_dataloader.dataset.pipeline.1.type": "FixScaleResize"}, "FixScaleResize"),
        ("faster_rcnn", {"model.roi_head.bbox_roi_extractor.roi_layer.pool_mode": "max"}, "averaging RoIAlign"),
        ("retinanet", {"model.bbox_head.bbox_coder.type": "LegacyDeltaXYWHBBoxCoder"}, "LegacyDelta"),
        ("retinanet", {"test_cfg.fp16": True}, "half precision"),
        ("paa/paa_r50_fpn_1x_coco", {}, "PAAHead predicts by steps of its own"),
        (
            "faster_rcnn",
            {"model.roi_head.type": "DoubleHeadRoIHead", "model.roi_head.reg_roi_scale_factor": 1},
            "Double",
        ),
        pytest.param("vfnet/vfnet_r50_fpn_1x_coco", {}, "DeformConv", marks=SLOW),
    ],
)
def test_what_has_no_graph_is_refused_by_name(name, change, reason):
    cfg = small(name)
    cfg.merge_from_dict(change)
    with pytest.raises(UserError, match=reason):
        to_onnx(traceable(cfg, shrunken.build(cfg)), {})
