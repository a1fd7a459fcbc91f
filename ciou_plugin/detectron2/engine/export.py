"""A Detectron2 model and its test mapper, in the terms of `hosts.export`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from detectron2 import modeling as stock
from detectron2.data import DatasetMapper, transforms
from detectron2.layers import ROIAlign
from detectron2.modeling.box_regression import Box2BoxTransformLinear
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.modeling.roi_heads import CascadeROIHeads, FastRCNNOutputLayers, Res5ROIHeads
from detectron2.structures import Boxes, ImageList
from PIL.Image import Resampling
from torch import Tensor

from ciou_plugin.detectron2.config.loading import AnyConfig
from ciou_plugin.detectron2.dense import OneStageMixin
from ciou_plugin.detectron2.roi_heads import CIoUCascadeROIHeads, CIoUOutputLayers
from ciou_plugin.hosts.export import known_base, refusal
from ciou_plugin.hosts.export.boxes import Decoder, FinalSteps, Level, by_anchor
from ciou_plugin.hosts.export.images import Pad, Preparation, Resize
from ciou_plugin.hosts.export.network import Network
from ciou_plugin.hosts.export.regions import Cascade, pooled
from ciou_plugin.ops.options import plain_nms

Features = Mapping[str, Tensor]
USUAL_STEPS = "test with a bilinear ResizeShortestEdge or Resize to one size"
PREDICTING = ("forward", "preprocess_image", "inference", "forward_inference", "inference_single_image")
IN_REGIONS = ("forward", "forward_with_given_boxes", "_forward_box", "_forward_mask", "_run_stage")
DETECTORS = (stock.GeneralizedRCNN, stock.RetinaNet, FCOS, OneStageMixin)
ROI_HEADS = (stock.StandardROIHeads, Res5ROIHeads, CascadeROIHeads, CIoUCascadeROIHeads)
OUTPUT_LAYERS = (FastRCNNOutputLayers, CIoUOutputLayers)


def traceable(config: AnyConfig, model: Any) -> Network:
    if config.setting("tta"):
        raise refusal("test-time augmentation has no graph", "set TEST.AUG.ENABLED=False")
    mapper = config.build_mapper(training=False)
    known_base(mapper, ["__call__"], [DatasetMapper])
    if mapper.image_format not in ("RGB", "BGR"):
        raise refusal(f"it reads images as {mapper.image_format!r}, and the file takes RGB", "train it on RGB")
    steps, takes_bgr = list(_steps(mapper.augmentations.augs)), mapper.image_format == "BGR"
    network = Detectron2Network(model)
    square = getattr(model.backbone, "padding_constraints", {}).get("square_size", 0)  # ViTDet's
    padding = Pad((square, square), divisor=max(model.backbone.size_divisibility, 1))
    network.preparation = Preparation(steps, takes_bgr, model.pixel_mean, model.pixel_std, padding)
    return network


def _steps(augmentations: Sequence[Any]) -> Iterator[Resize]:
    for step in augmentations:
        name = type(step).__name__
        if type(step) not in (transforms.ResizeShortestEdge, transforms.Resize):
            raise refusal(f"its test mapper has {name}, which has no graph", USUAL_STEPS)
        if step.interp != Resampling.BILINEAR:
            raise refusal(f"the {name} of its test mapper is not bilinear", USUAL_STEPS)
        if type(step) is transforms.Resize:
            yield Resize(step.shape, antialias=True)
        elif len(set(step.short_edge_length)) > 1:
            raise refusal(f"the {name} of its test mapper picks a size at random", USUAL_STEPS)
        elif short := step.short_edge_length[0]:
            yield Resize((min(short, step.max_size), step.max_size), keep_ratio=True, antialias=True)


class Detectron2Network(Network):
    clips_last = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        if known_base(model, (*PREDICTING, "_decode_per_level_predictions"), DETECTORS) is stock.GeneralizedRCNN:
            self.cascade, owner = _cascade(model.roi_heads)
            cap = owner.test_topk_per_image
        else:
            owner, cap = model, model.max_detections_per_image
        ours = getattr(owner, "nms", None)
        options = ours.options_at(owner.test_nms_thresh) if ours else plain_nms(owner.test_nms_thresh)
        uncapped = cap < 0 and (ours or self.cascade)  # a stock one-stage detector slices by a negative cap too
        self.final = FinalSteps(options.for_detector(owner.test_score_thresh), None if uncapped else cap)

    def layers(self, images: Tensor) -> Any:
        features = self.model.backbone(images)
        return features if self.cascade else self.model.head([features[name] for name in self.model.head_in_features])

    def levels(self, outputs: Sequence[Sequence[Tensor]]) -> Iterator[Level]:
        model = self.model
        decoder, limits = _decoder(model), (model.test_score_thresh, model.test_topk_candidates)
        for anchors, logits, deltas, *centerness in zip(model.anchor_generator(outputs[0]), *outputs, strict=True):
            scores = by_anchor(logits, model.num_classes).sigmoid()
            for factor in centerness:
                scores = (scores * by_anchor(factor, 1).sigmoid()).sqrt()
            yield Level(anchors.tensor, by_anchor(deltas, 4), decoder, scores, *limits)

    def proposals(self, features: Features, images: Tensor, size: Tensor) -> Tensor:
        (proposals,), _ = self.model.proposal_generator(ImageList(images, [size]), features, None)
        return proposals.proposal_boxes.tensor

    def host_input(self, image: Tensor) -> dict[str, Any]:
        return {"image": image.flip(0) if self.preparation.takes_bgr else image}


def _decoder(owner: Any, clips: bool = False) -> Decoder:
    transform = owner.box2box_transform

    def decode(priors: Tensor, deltas: Tensor) -> Tensor:
        if type(transform) is not Box2BoxTransformLinear:
            return transform.apply_deltas(deltas, priors)
        # FCOS's transform writes into slices, which would become scatters.
        centres = 0.5 * (priors[:, :2] + priors[:, 2:])
        reach = deltas.relu() * (priors[:, 2:3] - priors[:, :1] if transform.normalize_by_size else 1)
        return torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1)

    return Decoder(decode, clips)


def _cascade(heads: Any) -> tuple[Cascade, Any]:
    """With it comes the last stage's output layers, which hold the settings of the NMS."""
    known_base(heads, IN_REGIONS, ROI_HEADS)
    if getattr(heads, "keypoint_on", False):
        raise refusal("the file has no output for keypoints", "export a model that predicts boxes or masks")
    is_res5 = isinstance(heads, Res5ROIHeads)
    box_head = partial(torch.mean, dim=(2, 3)) if is_res5 else heads.box_head
    parts: Any = box_head, heads.box_predictor
    stages = list(zip(*parts, strict=True)) if isinstance(heads, CascadeROIHeads) else [parts]
    for _, layers in stages:
        known_base(layers, ("inference", "predict_probs", "predict_boxes"), OUTPUT_LAYERS)
    if heads.mask_on:
        known_base(heads.mask_head, ["forward"], [stock.BaseMaskRCNNHead])
    for part in heads.modules():
        if isinstance(part, ROIPooler) and any(type(layer) is not ROIAlign for layer in part.level_poolers):
            raise refusal("it pools regions by other means than ROIAlign")

    def regions(features: Features, boxes: Tensor, job: str) -> Tensor:
        prefix = "" if is_res5 else f"{job}_"
        pooler = getattr(heads, f"{prefix}pooler")
        rule = pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
        maps = [features[name] for name in getattr(heads, f"{prefix}in_features")]
        found = pooled(maps, pooler.level_poolers, boxes, assign_boxes_to_levels([Boxes(boxes)], *rule))
        return heads.res5(found) if is_res5 else found

    def run(head: Any, layers: Any, features: Features, boxes: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = layers(head(regions(features, boxes, "box")))
        return logits.sigmoid() if getattr(layers, "use_sigmoid_ce", False) else logits.softmax(1), deltas

    def mask_head(features: Features, boxes: Tensor) -> Tensor:
        return heads.mask_head.layers(regions(features, boxes, "mask"))

    for_boxes = [(partial(run, head, layers), _decoder(layers, clips=True)) for head, layers in stages]
    _, last = stages[-1]
    return Cascade(for_boxes, lambda scores: scores, last.test_score_thresh, [mask_head] * heads.mask_on), last
