"""What Detectron2's detectors do in inference, in a form that holds in a trace.

The layers, anchors, box transforms and the whole RPN are the model's own. Only the steps that branch on a count are
written out here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from detectron2 import modeling as stock
from detectron2.layers import ROIAlign
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.modeling.roi_heads import CascadeROIHeads, FastRCNNOutputLayers, Res5ROIHeads
from detectron2.structures import Boxes, ImageList
from torch import Tensor, nn

from ciou_plugin.detectron2.dense import OneStageMixin
from ciou_plugin.detectron2.roi_heads import CIoUCascadeROIHeads, CIoUOutputLayers
from ciou_plugin.hosts.export import known_base, refusal
from ciou_plugin.hosts.export.boxes import Found, above, by_anchor, clipped, decoded, deltas_of, joined, with_spare
from ciou_plugin.hosts.export.pixels import pad, round_up
from ciou_plugin.hosts.export.regions import masks_of, pooled
from ciou_plugin.ops.options import plain_nms

Features = Mapping[str, Tensor]
PREDICTING = (
    "forward",
    "preprocess_image",
    "inference",
    "forward_inference",
    "inference_single_image",
    "_decode_per_level_predictions",
)
IN_REGIONS = ("forward", "forward_with_given_boxes", "_forward_box", "_forward_mask", "_run_stage")
DETECTORS = (stock.GeneralizedRCNN, stock.RetinaNet, FCOS, OneStageMixin)
ROI_HEADS = (stock.StandardROIHeads, Res5ROIHeads, CascadeROIHeads, CIoUCascadeROIHeads)


class Network(nn.Module):
    """From one resized image to its detections, and each one's mask within its box if the model has any."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        if known_base(model, PREDICTING, DETECTORS) is stock.GeneralizedRCNN:
            self.stages = _Stages(model.roi_heads)
            owner = self.stages.predictors[-1]
            self.cap = owner.test_topk_per_image if owner.test_topk_per_image >= 0 else None
        else:
            owner, self.cap = model, model.max_detections_per_image
        self.options = plain_nms(owner.test_nms_thresh)
        if getattr(owner, "nms", None) is not None:
            self.options = owner.nms.options_at(owner.test_nms_thresh).for_detector(owner.test_score_thresh, self.cap)
            self.cap = None

    def forward(self, image: Tensor, size: Tensor) -> tuple[Found, Tensor | None]:
        model = self.model
        square = getattr(model.backbone, "padding_constraints", {}).get("square_size", 0)  # ViTDet's
        padded = round_up(torch.tensor([square] * 2) if square else size, max(model.backbone.size_divisibility, 1))
        image = pad((image - model.pixel_mean) / model.pixel_std, padded)
        images = ImageList(image.reshape(1, 3, *image.shape[1:]), [size])
        features = model.backbone(images.tensor)
        if not isinstance(model, stock.GeneralizedRCNN):
            return joined(_dense(model, features)).after_nms(self.options).first(self.cap), None
        (proposals,), _ = model.proposal_generator(images, features, None)
        found = self.stages.candidates(features, proposals.proposal_boxes.tensor, size)
        found = found.after_nms(self.options).first(self.cap)
        return found, self.stages.masks(features, found) if model.roi_heads.mask_on else None


def _dense(model: Any, features: Features) -> Iterator[Found]:
    levels = [features[name] for name in model.head_in_features]
    for anchors, logits, deltas, *centerness in zip(model.anchor_generator(levels), *model.head(levels), strict=True):
        scores = by_anchor(logits, model.num_classes).sigmoid()
        for factor in centerness:
            scores = (scores * by_anchor(factor, 1).sigmoid()).sqrt()
        rows, labels, scores = above(scores, model.test_score_thresh, model.test_topk_candidates)
        deltas, priors = by_anchor(deltas, 4).index_select(0, rows), anchors.tensor.index_select(0, rows)
        yield Found(decoded(model.box2box_transform.apply_deltas, deltas, priors), scores, labels)


class _Stages:
    """The heads after the RPN. Standard RoI heads are a cascade of one."""

    def __init__(self, heads: Any) -> None:
        known_base(heads, IN_REGIONS, ROI_HEADS)
        if getattr(heads, "keypoint_on", False):
            raise refusal("the file has no output for keypoints", "export a model that predicts boxes or masks")
        self.heads, is_cascade = heads, isinstance(heads, CascadeROIHeads)
        self.predictors = list(heads.box_predictor) if is_cascade else [heads.box_predictor]
        self.is_res5 = isinstance(heads, Res5ROIHeads)
        for layers in self.predictors:
            known_base(
                layers, ("inference", "predict_probs", "predict_boxes"), (FastRCNNOutputLayers, CIoUOutputLayers)
            )
        if heads.mask_on:
            known_base(heads.mask_head, ["forward"], [stock.BaseMaskRCNNHead])
        for pooler in (part for part in heads.modules() if isinstance(part, ROIPooler)):
            if any(type(layer) is not ROIAlign for layer in pooler.level_poolers):
                raise refusal("it pools regions by other means than ROIAlign")

    def _regions(self, features: Features, boxes: Tensor, job: str) -> Tensor:
        """The input of the head for `job`, "box" or "mask", with a spare row."""
        heads, boxes, prefix = self.heads, with_spare(boxes), "" if self.is_res5 else f"{job}_"
        pooler, levels = getattr(heads, f"{prefix}pooler"), None
        if len(pooler.level_poolers) > 1:
            rule = pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
            levels = assign_boxes_to_levels([Boxes(boxes)], *rule)
        maps = [features[name] for name in getattr(heads, f"{prefix}in_features")]
        regions = pooled(maps, pooler.level_poolers, boxes, levels)
        return heads.res5(regions) if self.is_res5 else regions

    def candidates(self, features: Features, boxes: Tensor, size: Tensor) -> Found:
        by_stage = []
        for stage, layers in enumerate(self.predictors):
            regions = self._regions(features, boxes, "box")
            if self.is_res5:
                logits, deltas = layers(regions.mean((2, 3)))
            else:
                head = self.heads.box_head
                logits, deltas = layers((head[stage] if isinstance(head, nn.ModuleList) else head)(regions))
            by_stage.append(logits.sigmoid() if getattr(layers, "use_sigmoid_ce", False) else logits.softmax(1))
            if layers is not self.predictors[-1]:
                boxes = clipped(decoded(layers.box2box_transform.apply_deltas, deltas[:-1], boxes), size)
        scores = sum(by_stage[1:], by_stage[0]) * (1 / len(by_stage))
        rows, labels, scores = above(scores[:-1, :-1], layers.test_score_thresh)  # the last column is the background
        deltas, boxes = deltas_of(deltas, rows, labels), boxes.index_select(0, rows)
        return Found(clipped(decoded(layers.box2box_transform.apply_deltas, deltas, boxes), size), scores, labels)

    def masks(self, features: Features, found: Found) -> Tensor:
        logits = self.heads.mask_head.layers(self._regions(features, found.boxes, "mask"))
        return masks_of(logits, found.labels).sigmoid()
