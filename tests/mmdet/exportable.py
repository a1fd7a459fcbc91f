"""Shrunken detectors with a test pipeline to match, and with scores that are spread out."""

from mmengine.registry import init_default_scope

from ciou_plugin.hosts.swap import Swap
from ciou_plugin.mmdet.engine import data
from ciou_plugin.mmdet.engine.predict import MMDetPredictor
from tests.engine.exports import CLASSES, GREY, enliven, pictures, silence_blank
from tests.mmdet import shrunken

OURS = Swap(nms="ours")
ZOO = {
    "atss": "atss/atss_r50_fpn_1x_coco",
    "cascade_mask_rcnn": "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco",
    "faster_rcnn": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco",
    "fcos": "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco",
    "fsaf": "fsaf/fsaf_r50_fpn_1x_coco",
    "gfl": "gfl/gfl_r50_fpn_1x_coco",
    "mask_rcnn": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco",
    "retinanet": "retinanet/retinanet_r50_fpn_1x_coco",
    "rtmdet": "rtmdet/rtmdet_tiny_8xb32-300e_coco",
    "ssd": "ssd/ssd300_coco",
    "yolov3": "yolo/yolov3_d53_8xb8-320-273e_coco",
    "yolox": "yolox/yolox_nano_8xb8-300e_coco",
}


def small(name, swap=None):
    init_default_scope("mmdet")
    cfg = shrunken.shrink(shrunken.stock(ZOO.get(name, name), swap))
    for step in data.leaves(cfg.test_dataloader.dataset)[0].pipeline:
        if step.type == "Resize":
            step.scale = tuple(side // 5 if side > 700 else 128 for side in step.scale)
        if step.get("size"):
            step.size = (128, 128)
    if name == "yolox":  # a hundred random layers of SiLU would overflow on all but one image
        for part in (cfg.model.backbone, cfg.model.neck, cfg.model.bbox_head):
            part.act_cfg = dict(type="ReLU")
    cfg.model.data_preprocessor.update(mean=[GREY] * 3, std=[60.0, 50.0, 40.0])
    return cfg


def prepared(cfg, folder):
    """The model, its host's detector and the images, at a threshold that leaves nothing in the first image."""
    model, images = shrunken.build(cfg), pictures(folder)
    host = MMDetPredictor(model, cfg, data.test_loader(cfg), CLASSES)
    enliven(model, host, images[2])
    test_cfg = (model.roi_head if hasattr(model, "roi_head") else model.bbox_head).test_cfg
    silence_blank(host, images[0], lambda threshold: test_cfg.update(score_thr=threshold))
    return model, host, images
