"""An MMDetection model and its test pipeline, in the terms of `hosts.export`."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmcv import transforms as basic
from mmcv.ops import RoIAlign
from mmdet.datasets import transforms as stock
from mmdet.models import DetDataPreprocessor, SingleStageDetector, TwoStageDetector
from mmdet.models import dense_heads as dense
from mmdet.models import roi_heads as roi
from mmdet.models import task_modules as coders
from mmdet.models.backbones.csp_darknet import Focus
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn

from ciou_plugin.hosts.config import Config
from ciou_plugin.hosts.export import known_base, refusal
from ciou_plugin.hosts.export.boxes import Decoder, FinalSteps, Level, by_anchor, joined
from ciou_plugin.hosts.export.images import Pad, Preparation, Resize, size_of
from ciou_plugin.hosts.export.network import Network
from ciou_plugin.hosts.export.regions import Cascade, as_rois, pasted, pooled
from ciou_plugin.hosts.keys import value_at
from ciou_plugin.mmdet.engine import data
from ciou_plugin.mmdet.nms import PLUMBING, is_ours, options_of
from ciou_plugin.ops.options import NMSOptions

Features = Sequence[Tensor]
LOADERS = (basic.LoadImageFromFile, stock.LoadImageFromNDArray)
RESIZES, PADS = (basic.Resize, stock.Resize), (basic.Pad, stock.Pad)
WITHOUT_EFFECT = (basic.LoadAnnotations, stock.LoadAnnotations, stock.LoadPanopticAnnotations, stock.PackDetInputs)
USUAL_STEPS = "test with a bilinear Resize and a constant Pad alone, and normalise in the data_preprocessor"
PREDICTING = ("predict", "predict_by_feat", "_predict_by_feat_single", "_bbox_post_process")
IN_REGIONS = ("predict", "predict_bbox", "predict_mask", "_bbox_forward", "_mask_forward", "_refine_roi")
# Other coders clip in their own ways.
CODERS = (coders.DeltaXYWHBBoxCoder, coders.TBLRBBoxCoder, coders.DistancePointBBoxCoder)
PLAIN_SETTINGS = (*PLUMBING, "iou_threshold", "score_threshold", "max_num", "class_agnostic")


def traceable(config: Config, model: Any) -> Network:
    if value_at(config.cfg, "test_cfg.fp16"):
        raise refusal("it is tested in half precision", "set test_cfg.fp16=False")
    network, first = MMDetNetwork(model), model.data_preprocessor
    known_base(first, ["forward"], (DetDataPreprocessor, ImgDataPreprocessor))
    steps = list(_steps(basic.Compose(data.leaves(data.test_loader(config.cfg).dataset)[0].pipeline).transforms))
    mean, std = (first.mean, first.std) if first._enable_normalize else (torch.zeros(3, 1, 1), torch.ones(3, 1, 1))
    padding = Pad(divisor=first.pad_size_divisor, color=[float(first.pad_value)] * 3)
    network.preparation = Preparation(steps, not first._channel_conversion, mean, std, padding)
    return network


def for_mmdeploy(model: Any, pastes: bool) -> Network:
    """As in MMDeploy: `dets`, `labels` and any `masks`, at the input's scale, with a last row of zeros."""

    def forward(image: Tensor) -> tuple[Tensor, ...]:
        found, masks = network.detect(image, size_of(image), torch.ones(2))
        rows = [torch.cat([found.boxes, found.scores[:, None]], 1), found.labels]
        if masks is not None:
            rows.append(pasted(masks, found.boxes, size_of(image), network.mask_threshold) if pastes else masks)
        return tuple(torch.cat([each, each.new_zeros(1, *each.shape[1:])])[None] for each in rows)

    network = MMDetNetwork(model).eval()
    network.forward = forward
    return network


def _steps(pipeline: Sequence[Any]) -> Iterator[Resize | Pad]:
    """The host gives a width before a height, and its images are BGR."""
    dot = np.zeros((1, 1, 3), np.float32 if any(getattr(step, "to_float32", 0) for step in pipeline) else np.uint8)
    for step in pipeline:
        if type(step) in LOADERS:
            if step.color_type not in ("color", "color_ignore_orientation"):
                raise refusal(f"it loads images as {step.color_type!r}, and the file takes RGB", "train it on RGB")
        elif type(step) in RESIZES and step.interpolation == "bilinear":
            size, factors = (each and each[::-1] for each in (step.scale, step.scale_factor))
            yield Resize(size, factors, step.keep_ratio, antialias=step.backend == "pillow")
        elif type(step) in PADS and step.padding_mode == "constant":
            # The host is asked for the colour, as it reads an integer as a grey and a float as a blue.
            color = basic.Pad(size=(2, 2), pad_val=step.pad_val)({"img": dot})["img"][1, 1, ::-1].astype(float)
            yield Pad(step.size and step.size[::-1], step.pad_to_square, step.size_divisor or 1, color.tolist())
        elif type(step) not in WITHOUT_EFFECT:
            mode = getattr(step, "padding_mode", None) or getattr(step, "interpolation", "")
            raise refusal(f"its test pipeline has a {mode} {type(step).__name__}, which has no graph", USUAL_STEPS)


class MMDetNetwork(Network):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model = _without_focus(model)
        if known_base(model, ["predict"], (SingleStageDetector, TwoStageDetector)) is SingleStageDetector:
            head = model.bbox_head
            levels = DENSE[known_base(head, PREDICTING, DENSE)]
            self.levels, self.final, self.rescales_first = partial(levels, head), _final_steps(head), True
            self.clips = levels not in (_yolox, _yolov3) and _decoder(head).clips
            return
        if not model.with_rpn:
            raise refusal("it needs proposals from a file")
        known_base(model.rpn_head, PREDICTING, [dense.RPNHead])
        test_cfg = model.roi_head.test_cfg
        self.cascade, self.rpn_steps = _cascade(model.roi_head), _final_steps(model.rpn_head)
        self.final = FinalSteps(_nms(test_cfg), _limit(test_cfg, "max_per_img"))
        self.rescales_first = not model.roi_head.with_mask
        if model.roi_head.with_mask:
            self.mask_threshold = test_cfg["mask_thr_binary"]
            if self.mask_threshold <= 0:
                raise refusal("its masks are not thresholded", "set model.test_cfg.rcnn.mask_thr_binary=0.5")

    def layers(self, images: Tensor) -> Any:
        features = self.model.extract_feat(images)
        return features if self.cascade else self.model.bbox_head(features)

    def proposals(self, features: Features, images: Tensor, size: Tensor) -> Tensor:
        """Every score passes, and levels take the place of labels."""
        head, found = self.model.rpn_head, []
        for number, level in enumerate(_usual(head, head(features))):
            best = level._replace(threshold=-1, limit=_limit(head.test_cfg, "nms_pre")).candidates(size)
            found.append(best._replace(labels=best.labels + number))
        return self.rpn_steps(joined(found)).boxes

    def host_input(self, image: Tensor) -> dict[str, Any]:
        sample = DetDataSample(metainfo={"img_shape": image.shape[1:], "scale_factor": (1, 1)})
        return {"inputs": image.flip(0), "data_samples": sample}


def _without_focus(model: Any) -> Any:
    """YOLOX's first layer slices the image in four and convolves that. One wider convolution is faster."""
    if type(getattr(model.backbone, "stem", None)) is not Focus:
        return model
    model = copy.deepcopy(model)
    model.backbone.stem = nn.Sequential(*model.backbone.stem.conv.children())  # plain layers, even if it was fused
    conv = model.backbone.stem[0]
    weight = conv.weight.data.unflatten(1, (2, 2, -1)).permute(0, 3, 4, 2, 5, 1)  # slices go by x, then by y
    conv.weight.data = weight.flatten(4).flatten(2, 3)
    conv.stride, conv.padding = ([2 * each for each in pair] for pair in (conv.stride, conv.padding))
    return model


def _limit(settings: Mapping[str, Any], key: str) -> Any:
    """None for a setting that is absent, or switched off with 0 or -1."""
    return settings[key] if settings.get(key, 0) > 0 else None


def _nms(test_cfg: Mapping[str, Any]) -> NMSOptions:
    settings = test_cfg["nms"]
    if is_ours(settings):
        return options_of(settings).for_detector(test_cfg.get("score_thr"))
    if (name := getattr(settings.get("type"), "__name__", settings.get("type", "nms"))) != "nms":
        raise refusal(f"its NMS is {name!r}, which has no graph", "set a plain one, or pass `adapt` for ours")
    if unknown := [key for key in settings if key not in PLAIN_SETTINGS and (key, settings[key]) != ("offset", 0)]:
        raise refusal(f"its NMS sets {unknown[0]}, which has no graph", "remove that setting")
    return NMSOptions(
        criterion="iou",
        iou_threshold=settings["iou_threshold"],
        min_score=_limit(settings, "score_threshold"),
        max_num=_limit(settings, "max_num"),
        class_agnostic=settings.get("class_agnostic", False),
    )


def _final_steps(head: Any) -> FinalSteps:
    if isinstance(head, dense.YOLOXHead):  # it has neither a least size nor a cap
        return FinalSteps(_nms(head.test_cfg))
    return FinalSteps(_nms(head.test_cfg), head.test_cfg["max_per_img"], head.test_cfg.get("min_bbox_size", -1))


def _decoder(head: Any) -> Decoder:
    """The coders' own clipping fails in an export."""
    coder = head.bbox_coder
    known_base(coder, ["decode"], CODERS)

    def decode(priors: Tensor, deltas: Tensor) -> Tensor:
        return get_box_tensor(coder.decode(priors[None], deltas[None]))[0]  # MMDeploy's versions need a batch

    return Decoder(decode, getattr(coder, "clip_border", True))


def _priors(head: Any, maps: Features, **keywords: Any) -> list[Tensor]:
    sizes = [level.shape[-2:] for level in maps]
    return [get_box_tensor(each) for each in head.prior_generator.grid_priors(sizes, device="cpu", **keywords)]


def _limits(head: Any) -> tuple[float, int]:
    return head.test_cfg.get("score_thr", 0), head.test_cfg.get("nms_pre", -1)


def _usual(head: Any, outputs: Sequence[Features]) -> Iterator[Level]:
    for priors, logits, deltas, *centerness in zip(_priors(head, outputs[0]), *outputs, strict=True):
        logits = by_anchor(logits, head.cls_out_channels)
        if getattr(head.loss_cls, "custom_cls_channels", False):
            scores = head.loss_cls.get_activation(logits)
        else:
            scores = logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(1)[:, :-1]
        factor = by_anchor(centerness[0], 1).sigmoid() if centerness else None
        yield Level(priors, by_anchor(deltas, 4), _decoder(head), scores, *_limits(head), factor)


def _gfl(head: Any, outputs: Sequence[Features]) -> Iterator[Level]:
    """Its priors are anchors, and its deltas a distribution for each side."""
    for level, (stride, _) in zip(_usual(head, outputs), head.prior_generator.strides, strict=True):
        yield level._replace(priors=head.anchor_center(level.priors), deltas=head.integral(level.deltas) * stride)


def _in_one_level(maps: Features, width: int) -> Tensor:
    return torch.cat([each.permute(0, 2, 3, 1).reshape(len(each), -1, width) for each in maps], 1).flatten(0, 1)


def _yolox(head: Any, outputs: Sequence[Features]) -> Iterator[Level]:
    logits, deltas, objectness = map(_in_one_level, outputs, (head.cls_out_channels, 4, 1))
    scores = logits.amax(1, keepdim=True).sigmoid() * objectness.sigmoid()
    priors = torch.cat(_priors(head, outputs[0], with_stride=True))
    yield Level(priors, deltas, Decoder(head._bbox_decode), scores, head.test_cfg["score_thr"], classes=logits)


def _yolov3(head: Any, outputs: Sequence[Features]) -> Iterator[Level]:
    def decode(priors: Tensor, deltas: Tensor) -> Tensor:
        deltas = torch.cat([deltas[:, :2].sigmoid(), deltas[:, 2:]], 1)
        return get_box_tensor(head.bbox_coder.decode(priors[:, :4], deltas, priors[:, 4:]))

    levels = zip(_priors(head, outputs[0]), head.featmap_strides, strict=True)
    priors = torch.cat([torch.cat([each, torch.full_like(each[:, :1], stride)], 1) for each, stride in levels])
    rows = _in_one_level(outputs[0], head.num_attrib)
    objectness = rows[:, 4:5].sigmoid()
    scores = rows[:, 5:].sigmoid() * (objectness >= head.test_cfg.get("conf_thr", -1))
    yield Level(priors, rows[:, :4], Decoder(decode), scores, *_limits(head), objectness)


DENSE: dict[type, Callable[..., Iterator[Level]]] = {
    BaseDenseHead: _usual,
    dense.RTMDetHead: _usual,  # it inherits all these methods, until MMDeploy gives it one
    dense.GFLHead: _gfl,
    dense.YOLOXHead: _yolox,
    dense.YOLOV3Head: _yolov3,
}


def _cascade(heads: Any) -> Cascade:
    is_cascade = known_base(heads, IN_REGIONS, (roi.StandardRoIHead, roi.CascadeRoIHead)) is roi.CascadeRoIHead

    def stages(extractors: Any, parts: Any) -> Iterator[tuple[Any, Any]]:
        for extractor, part in zip(extractors, parts, strict=True) if is_cascade else [(extractors, parts)]:
            known_base(part, (*PREDICTING, "regress_by_class"), (roi.BBoxHead, roi.FCNMaskHead))
            known_base(extractor, ["forward"], [roi.SingleRoIExtractor])
            if any(type(layer) is not RoIAlign or layer.pool_mode != "avg" for layer in extractor.roi_layers):
                raise refusal("it pools regions by other means than an averaging RoIAlign")
            yield partial(run, extractor, part), part

    def run(extractor: Any, part: Any, features: Features, boxes: Tensor) -> Any:
        levels = extractor.map_roi_levels(as_rois(boxes), extractor.num_inputs)
        regions = pooled(features, extractor.roi_layers, boxes, levels)
        return part(heads.shared_head(regions) if heads.with_shared_head else regions)

    for_boxes = [(head, _decoder(part)) for head, part in stages(heads.bbox_roi_extractor, heads.bbox_head)]
    for_masks = [head for head, _ in stages(heads.mask_roi_extractor, heads.mask_head)] if heads.with_mask else []
    last = heads.bbox_head[-1] if is_cascade else heads.bbox_head
    activation = last.loss_cls.get_activation if last.custom_cls_channels else partial(torch.softmax, dim=1)
    return Cascade(for_boxes, activation, heads.test_cfg["score_thr"], for_masks)
