"""Stock detectors made small enough to train on a CPU, and pictures to give them. Heads keep their logic."""

import re
from contextlib import contextmanager

import numpy as np
import torch
from mmdet.models.backbones.trident_resnet import TridentConv
from mmdet.models.dense_heads import CenterNetUpdateHead, FCOSHead, GuidedAnchorHead, RTMDetHead, YOLOXHead
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine import ConfigDict, MessageHub
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData, PixelData

from ciou_plugin.mmdet.config.reading import ZOO, read_file
from ciou_plugin.mmdet.config.swap import apply_swap
from ciou_plugin.mmdet.dispatch import recorded
from ciou_plugin.mmdet.engine.predict import MMDetPredictor

SIZE, CLASSES, WIDTH = 96, 3, 32
RESNET = dict(type="ResNet", depth=18, base_channels=8, stem_channels=8, norm_eval=False)
WIDTHS = {"in_channels", "out_channels", "feat_channels", "conv_out_channels", "fc_out_channels", "point_feat_channels"}
WIDTHS.add("out_conv_channels")
COUNTS = dict(stacked_convs=1, num_convs=1, num_queries=30, dense_topk_ratio=1.0, num_proposals=10, corner_topk=32)
LIMITS = dict(nms_pre=100, max_per_img=100, num=32, num_layers=2, feedforward_channels=64)


def stock(name, swap=None):
    cfg = read_file(str(ZOO / f"{name}.py"))  # by path: an mmdet:: name as a base reads the whole model index
    if swap is not None:
        apply_swap(cfg, swap)
    return cfg


def dicts(node):
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for item in node:
            yield from dicts(item)


def shrink(cfg):
    model = cfg.model
    is_resnet = model.backbone.type == "ResNet"
    has_fixed_width = "decoder" in model or model.type in ("SparseRCNN", "GridRCNN") or "SABLHead" in str(model)
    for part in dicts(model):
        for key, value in part.items():
            if key == "dynamic_conv_cfg":
                value.feat_channels = 2
            elif key in WIDTHS and is_resnet and not has_fixed_width and value in (128, 256, 512, 1024):
                part[key] = WIDTH
            elif isinstance(value, int | float) and key in COUNTS | LIMITS:
                part[key] = min(value, (COUNTS | LIMITS)[key])
        if "num_classes" in part and part["num_classes"] == 80:
            part["num_classes"] = CLASSES
        if part.get("type") == "DDODHead":
            part["use_dcn"] = False  # its kernel is larger than the top level
        if part.get("type") == "CascadeRPNHead":
            part["num_classes"] = 1  # the stock proposal config lacks this, and has a key that is no longer taken
        part.pop("sampling", None)
        if part.get("type") == "CondInstMaskHead":
            part["num_layers"] = 3  # the box head's num_params counts on it
        if "score_thr" in part:
            part["score_thr"] = 0.0
        if isinstance(part.get("init_cfg"), dict) and part["init_cfg"].get("type") == "Pretrained":
            part["init_cfg"] = None
    model.data_preprocessor.pop("batch_augments", None)
    if "bgr_to_rgb" in model.data_preprocessor:
        model.data_preprocessor.update(mean=[110.0] * 3, std=[60.0] * 3)
    if is_resnet:
        model.backbone = dict(RESNET, out_indices=model.backbone.out_indices)
        inputs = model.neck[0] if isinstance(model.neck, list) else model.neck
        widths = [8 * 2**stage for stage in model.backbone.out_indices]
        inputs.in_channels = widths if isinstance(inputs.in_channels, list) else widths[0]
    elif model.backbone.type == "TridentResNet":
        model.backbone.update(base_channels=2, stem_channels=8, norm_eval=False)
        model.rpn_head.update(in_channels=WIDTH, feat_channels=WIDTH)
        model.roi_head.shared_head = None
        model.rpn_head.anchor_generator.scales = [2]
        model.roi_head.bbox_roi_extractor.out_channels = model.roi_head.bbox_head.in_channels = WIDTH
        model.roi_head.bbox_roi_extractor.roi_layer.output_size = 7
    elif model.backbone.type == "SSDVGG":
        model.backbone = dict(RESNET, out_indices=(1, 2))
        model.neck.update(in_channels=(16, 32), out_channels=(16, 32, 32), level_strides=(2,), level_paddings=(1,))
        anchors = dict(strides=[8, 16, 32], ratios=[[2]] * 3, min_sizes=[14, 28, 48], max_sizes=[28, 48, 72])
        model.bbox_head.in_channels = (16, 32, 32)
        model.bbox_head.anchor_generator = dict(type="SSDAnchorGenerator", scale_major=False, **anchors)
    elif model.backbone.type == "Darknet":
        model.backbone = dict(RESNET, out_indices=(1, 2, 3))
        model.neck.update(in_channels=[64, 32, 16], out_channels=[16] * 3)
        model.bbox_head.update(in_channels=[16] * 3, out_channels=[WIDTH] * 3)
    elif model.backbone.type == "HourglassNet":
        model.backbone.update(downsample_times=1, stage_channels=[16, 16], stage_blocks=[1, 1], feat_channel=16)
        model.bbox_head.in_channels = 16
    if model.type == "YOLACT":
        model.bbox_head.anchor_generator.update(strides=[8, 16, 32, 48, 96], centers=None)
    return cfg


def build(cfg, seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
    model.init_weights()
    for part in model.modules():
        if isinstance(part, TridentConv):  # the host leaves these to a checkpoint
            torch.nn.init.kaiming_normal_(part.weight)
    head = getattr(model, "bbox_head", None)
    if isinstance(head, FCOSHead | CenterNetUpdateHead | RTMDetHead | YOLOXHead):
        for name, bias in head.named_parameters():
            if re.fullmatch(r"(.*conv|rtm)_reg.*bias", name):
                bias.data.fill_(2.5)  # these start with boxes too small, or too large, to overlap in part
    return model


def batch(images=2, scale=1.0, objects=3, seed=0):
    """Ellipses whose colour is their class, as a data loader would hand them over after resizing by `scale`."""
    random, y, x = np.random.default_rng(seed), *np.mgrid[:SIZE, :SIZE] + 0.5
    inputs, samples = [], []
    for _ in range(images):
        corners = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])[random.permutation(4)[:objects]]
        centres = SIZE * (0.27 + 0.46 * corners) + random.uniform(-3, 3, (objects, 2))
        radii, labels = random.uniform(12, 21, (objects, 2)), random.permutation(CLASSES)[:objects]
        masks = np.zeros((objects, SIZE, SIZE), np.uint8)
        picture = random.integers(0, 60, (3, SIZE, SIZE), np.uint8)
        for mask, (cx, cy), (rx, ry), label in zip(masks, centres, radii, labels, strict=True):
            mask[:] = ((x - cx) / rx) ** 2 + ((y - cy) / ry) ** 2 <= 1
            picture[label, mask > 0] = 230
        shape, original = (SIZE, SIZE), (round(SIZE / scale),) * 2
        meta = dict(img_shape=shape, ori_shape=original, scale_factor=(scale, scale), border=(0, SIZE, 0, SIZE))
        sample = DetDataSample(metainfo=meta)
        boxes = torch.tensor(np.hstack([centres - radii, centres + radii]), dtype=torch.float32)
        sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.tensor(labels), masks=BitmapMasks(masks, *shape))
        sample.gt_sem_seg = PixelData(sem_seg=torch.tensor(masks.any(0)[None], dtype=torch.long))
        inputs.append(torch.from_numpy(picture))
        samples.append(sample)
    return dict(inputs=inputs, data_samples=samples)


def losses(model, data):
    MessageHub.get_current_instance().update_info("epoch", 0)  # TOOD asks
    if not any("Mask" in type(part).__name__ or "YOLACT" in type(part).__name__ for part in model.modules()):
        for sample in data["data_samples"]:
            sample.gt_instances.pop("masks", None)
    return model.train()(**model.data_preprocessor(data, True), mode="loss")


def predict(model, data):
    model.eval()
    if isinstance(getattr(model, "bbox_head", None), GuidedAnchorHead):
        model.bbox_head.training = True  # else it runs a masked convolution, which mmcv has for GPUs alone
    with torch.no_grad():
        return [sample.pred_instances for sample in model.test_step(data)]


def replayed(cfg, model, scale=1.0):
    """The candidates that `tune_nms` would get for a batch."""
    given = batch(scale=scale)
    images = [dict(zip(given, each, strict=True)) for each in zip(*given.values(), strict=True)]
    return MMDetPredictor(model, cfg, ConfigDict(dataset=dict(pipeline=[])), "abc").run_to_nms(images)


@contextmanager
def recording():
    """The inputs of each run of our NMS."""
    token = recorded.set(calls := [])
    try:
        yield calls
    finally:
        recorded.reset(token)
