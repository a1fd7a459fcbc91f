"""What MMDetection's detectors do in `predict`, in a form that holds in a trace.

The layers, priors and box coders are the model's own. Only the steps that branch on a count are written out here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from mmcv.ops import RoIAlign
from mmdet.models import dense_heads as dense
from mmdet.models import roi_heads as roi
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.detectors import SingleStageDetector, TwoStageDetector
from mmdet.models.task_modules import DeltaXYWHBBoxCoder, DistancePointBBoxCoder, TBLRBBoxCoder, YOLOBBoxCoder
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn

from ciou_plugin.hosts.export import known_base, refusal
from ciou_plugin.hosts.export.boxes import (
    Found,
    above,
    best,
    by_anchor,
    clipped,
    decoded,
    deltas_of,
    joined,
    rows_where,
    with_spare,
)
from ciou_plugin.hosts.export.regions import as_rois, masks_of, pooled
from ciou_plugin.mmdet.nms import PLUMBING, from_config, is_ours
from ciou_plugin.ops.options import plain_nms

Features = Sequence[Tensor]
PREDICTING = ("predict", "predict_by_feat", "_predict_by_feat_single", "_bbox_post_process")
IN_REGIONS = ("predict", "predict_bbox", "predict_mask", "_bbox_forward", "_mask_forward", "_refine_roi")
CODERS = (DeltaXYWHBBoxCoder, DistancePointBBoxCoder, TBLRBBoxCoder, YOLOBBoxCoder)  # others clip in their own ways
PLAIN_SETTINGS = (*PLUMBING, "iou_threshold", "score_threshold", "max_num", "class_agnostic")


class Network(nn.Module):
    """From a batch of one prepared image to its detections, and each one's mask within its box if the model has any.

    `size` is the pipeline's `img_shape`, and boxes are divided by `scale`.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.mask_threshold = model, 0.5
        if known_base(model, ["predict"], (SingleStageDetector, TwoStageDetector)) is SingleStageDetector:
            self.candidates = DENSE[known_base(model.bbox_head, PREDICTING, DENSE)]
            self.nms = _nms(model.bbox_head.test_cfg)
            return
        if not model.with_rpn:
            raise refusal("it needs proposals from a file")
        known_base(model.rpn_head, PREDICTING, [dense.RPNHead])
        self.stages = _Stages(model.roi_head)
        self.rpn_nms, self.nms = _nms(model.rpn_head.test_cfg, is_rpn=True), _nms(model.roi_head.test_cfg)
        if model.roi_head.with_mask:
            self.mask_threshold = model.roi_head.test_cfg["mask_thr_binary"]
            if self.mask_threshold <= 0:
                raise refusal("its masks are not thresholded", "set model.test_cfg.rcnn.mask_thr_binary=0.5")

    def forward(self, image: Tensor, size: Tensor, scale: Tensor) -> tuple[Found, Tensor | None]:
        model = self.model
        features = model.extract_feat(image)
        if isinstance(model, SingleStageDetector):
            head = model.bbox_head
            found = joined(self.candidates(head, head(features), size))
            return _finish(head, self.nms, found._replace(boxes=found.boxes / scale)), None
        rpn, cap = model.rpn_head, model.roi_head.test_cfg["max_per_img"]
        proposals = _finish(rpn, self.rpn_nms, joined(_proposals(rpn, rpn(features), size)))
        found = self.stages.candidates(features, proposals.boxes, size)
        if not model.roi_head.with_mask:
            return self.nms(found._replace(boxes=found.boxes / scale)).first(cap if cap > 0 else None), None
        found = self.nms(found).first(cap if cap > 0 else None)
        return found._replace(boxes=found.boxes / scale), self.stages.masks(features, found)


def _nms(test_cfg: Mapping[str, Any] | None, is_rpn: bool = False) -> Callable[[Found], Found]:
    if not test_cfg or not (settings := test_cfg.get("nms")):
        raise refusal("its test_cfg has no nms")
    if is_ours(settings):
        options = from_config(settings).options.for_detector(test_cfg.get("score_thr"))
    elif (name := getattr(settings.get("type"), "__name__", settings.get("type", "nms"))) != "nms":
        fix = "give the RPN a plain one" if is_rpn else "add --adapt for ours, or set a plain NMS in the config"
        raise refusal(f"its NMS is {name!r}, which has no graph", fix)
    elif unknown := [key for key in settings if key not in PLAIN_SETTINGS and (key, settings[key]) != ("offset", 0)]:
        raise refusal(f"its NMS sets {unknown[0]}, which has no graph", "remove that setting")
    else:
        floor, cap = settings.get("score_threshold", 0), settings.get("max_num", -1)
        options = plain_nms(settings["iou_threshold"], floor if floor > 0 else None, cap if cap > 0 else None)
    return lambda found: found.after_nms(options, bool(settings.get("class_agnostic")))


def _finish(head: Any, nms: Callable[[Found], Found], found: Found) -> Found:
    if isinstance(head, dense.YOLOXHead):  # it has neither a least size nor a cap
        return nms(found)
    least = head.test_cfg.get("min_bbox_size", -1)
    return nms(found.larger_than(least) if least >= 0 else found).first(head.test_cfg["max_per_img"])


def _decode(head: Any, priors: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
    """The coders' own clipping fails in an export, so it is done here."""
    coder = head.bbox_coder

    def decode(priors: Tensor, deltas: Tensor) -> Tensor:
        if known_base(coder, ["decode"], CODERS) in (DeltaXYWHBBoxCoder, TBLRBBoxCoder):  # MMDeploy's take batches
            return get_box_tensor(coder.decode(priors[None], deltas[None]))[0]
        return get_box_tensor(coder.decode(priors, deltas))

    boxes = decoded(decode, priors, deltas)
    return clipped(boxes, size) if getattr(coder, "clip_border", True) else boxes


def _priors(head: Any, maps: Features, **keywords: Any) -> list[Tensor]:
    sizes = [level.shape[-2:] for level in maps]
    return [get_box_tensor(each) for each in head.prior_generator.grid_priors(sizes, device="cpu", **keywords)]


def _class_scores(head: Any, logits: Tensor) -> Tensor:
    logits = by_anchor(logits, head.cls_out_channels)
    if getattr(head.loss_cls, "custom_cls_channels", False):
        return head.loss_cls.get_activation(logits)
    return logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(1)[:, :-1]


def _passing(head: Any, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return above(scores, head.test_cfg.get("score_thr", 0), head.test_cfg.get("nms_pre", -1))


def _usual(head: Any, outputs: Sequence[Features], size: Tensor) -> Iterator[Found]:
    for priors, logits, deltas, *centerness in zip(_priors(head, outputs[0]), *outputs, strict=True):
        rows, labels, scores = _passing(head, _class_scores(head, logits))
        for factor in centerness:
            scores = scores * by_anchor(factor, 1).view(-1).gather(0, rows).sigmoid()
        deltas = by_anchor(deltas, head.bbox_coder.encode_size).index_select(0, rows)
        yield Found(_decode(head, priors.index_select(0, rows), deltas, size), scores, labels)


def _gfl(head: Any, outputs: Sequence[Features], size: Tensor) -> Iterator[Found]:
    levels = zip(_priors(head, outputs[0]), head.prior_generator.strides, *outputs, strict=True)
    for priors, (stride, _), logits, bins in levels:
        rows, labels, scores = _passing(head, by_anchor(logits, head.cls_out_channels).sigmoid())
        distances = head.integral(with_spare(by_anchor(bins, 4 * (head.reg_max + 1)).index_select(0, rows)))[:-1]
        centres = head.anchor_center(priors.index_select(0, rows))
        yield Found(_decode(head, centres, distances * stride, size), scores, labels)


def _yolox(head: Any, outputs: Sequence[Features], size: Tensor) -> Iterator[Found]:
    """A score is at most its objectness, so few rows need their classes looked at."""
    logits, deltas, objectness = (
        torch.cat([by_anchor(level, width) for level in maps])
        for maps, width in zip(outputs, (head.cls_out_channels, 4, 1), strict=True)
    )
    priors, threshold = torch.cat(_priors(head, outputs[0], with_stride=True)), head.test_cfg["score_thr"]
    objectness = objectness.view(-1).sigmoid()
    rows = rows_where(objectness >= threshold)
    scores, labels = with_spare(logits.index_select(0, rows)).sigmoid().max(1)
    boxes = decoded(head._bbox_decode, priors.index_select(0, rows), deltas.index_select(0, rows))
    found = Found(boxes, scores[:-1] * objectness.gather(0, rows), labels[:-1])
    yield found.where(found.scores >= threshold)


def _yolov3(head: Any, outputs: Sequence[Features], size: Tensor) -> Iterator[Found]:
    levels = [by_anchor(level, head.num_attrib) for level in outputs[0]]
    boxes = [
        get_box_tensor(head.bbox_coder.decode(priors, torch.cat([each[:, :2].sigmoid(), each[:, 2:4]], 1), stride))
        for priors, each, stride in zip(_priors(head, outputs[0]), levels, head.featmap_strides, strict=True)
    ]
    objectness = torch.cat(levels)[:, 4].sigmoid()
    likely = rows_where(objectness >= head.test_cfg.get("conf_thr", -1))
    rows, labels, scores = _passing(head, torch.cat(levels).index_select(0, likely)[:, 5:].sigmoid())
    rows = likely.gather(0, rows)
    yield Found(torch.cat(boxes).index_select(0, rows), scores * objectness.gather(0, rows), labels)


DENSE: dict[type, Callable[..., Iterator[Found]]] = {
    BaseDenseHead: _usual,
    dense.RTMDetHead: _usual,  # it inherits all these methods, until MMDeploy gives it one
    dense.GFLHead: _gfl,
    dense.YOLOXHead: _yolox,
    dense.YOLOV3Head: _yolov3,
}


def _proposals(head: Any, outputs: Sequence[Features], size: Tensor) -> Iterator[Found]:
    """Levels take the place of labels."""
    count = head.test_cfg.get("nms_pre", -1)
    for level, (priors, logits, deltas) in enumerate(zip(_priors(head, outputs[0]), *outputs, strict=True)):
        scores, deltas = _class_scores(head, logits).reshape(-1), by_anchor(deltas, 4)
        if count > 0:
            rows = best(scores, count)
            scores, deltas, priors = (each.index_select(0, rows) for each in (scores, deltas, priors))
        yield Found(_decode(head, priors, deltas, size), scores, torch.zeros_like(scores).long() + level)


class _Stages:
    """The heads after the RPN. A standard RoI head is a cascade of one."""

    def __init__(self, head: Any) -> None:
        is_cascade = known_base(head, IN_REGIONS, (roi.StandardRoIHead, roi.CascadeRoIHead)) is roi.CascadeRoIHead

        def stages(extractors: Any, heads: Any) -> list[tuple[Any, Any]]:
            return list(zip(extractors, heads, strict=True)) if is_cascade else [(extractors, heads)]

        self.threshold, self.shared = head.test_cfg["score_thr"], head.shared_head if head.with_shared_head else None
        self.for_boxes = stages(head.bbox_roi_extractor, head.bbox_head)
        self.for_masks = stages(head.mask_roi_extractor, head.mask_head) if head.with_mask else []
        for extractor, part in self.for_boxes + self.for_masks:
            known_base(part, (*PREDICTING, "regress_by_class"), (roi.BBoxHead, roi.FCNMaskHead))
            known_base(extractor, ["forward"], [roi.SingleRoIExtractor])
            if any(type(layer) is not RoIAlign or layer.pool_mode != "avg" for layer in extractor.roi_layers):
                raise refusal("it pools regions by other means than an averaging RoIAlign")

    def _run(self, extractor: Any, head: Any, features: Features, boxes: Tensor) -> Any:
        """The head's outputs, with a spare row."""
        boxes, count = with_spare(boxes), extractor.num_inputs
        levels = extractor.map_roi_levels(as_rois(boxes), count) if count > 1 else None
        regions = pooled(features, extractor.roi_layers, boxes, levels)
        return head(regions if self.shared is None else self.shared(regions))

    def candidates(self, features: Features, boxes: Tensor, size: Tensor) -> Found:
        by_stage = []
        for extractor, head in self.for_boxes:
            logits, deltas = self._run(extractor, head, features, boxes)
            by_stage.append(logits)
            if len(by_stage) < len(self.for_boxes):
                scores = head.loss_cls.get_activation(logits) if head.custom_activation else logits
                labels = scores[:, :-1].argmax(1)[:-1]
                boxes = _decode(head, boxes, deltas_of(deltas, torch.ones_like(labels).cumsum(0) - 1, labels), size)
        logits = sum(by_stage[1:], by_stage[0]) / len(by_stage)
        scores = head.loss_cls.get_activation(logits) if head.custom_cls_channels else logits.softmax(1)
        rows, labels, scores = above(scores[:-1, :-1], self.threshold)  # the last column is the background
        boxes = boxes.index_select(0, rows)
        if deltas is not None:
            boxes = _decode(head, boxes, deltas_of(deltas, rows, labels), size)
        return Found(boxes, scores, labels)

    def masks(self, features: Features, found: Found) -> Tensor:
        by_stage = [
            masks_of(self._run(extractor, head, features, found.boxes), found.labels).sigmoid()
            for extractor, head in self.for_masks
        ]
        return sum(by_stage[1:], by_stage[0]) / len(by_stage)
