"""The R-CNN family. The output layers hold the loss and the NMS; the ROI heads put them in place."""

import sys
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads import CascadeROIHeads, FastRCNNOutputLayers, Res5ROIHeads, StandardROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ciou_plugin.detectron2.loss import loss_settings, take_loss
from ciou_plugin.detectron2.nms import ClusterNMS, nms_from_config
from ciou_plugin.errors import UserError

Detected = tuple[list[Instances], list[Tensor]]  # each image's detections, and the proposals that they came from


class CIoUOutputLayers(FastRCNNOutputLayers):
    """`FastRCNNOutputLayers` with our losses beside its "giou" and "smooth_l1". `nms=None` keeps the stock NMS."""

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, nms: ClusterNMS | None = None, **stock: Any) -> None:
        loss = take_loss(stock.get("box_reg_loss_type", "smooth_l1"), stock)
        super().__init__(input_shape, **stock)
        self.box_loss, self.nms = loss, nms

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | loss_settings(cfg) | {"nms": nms_from_config(cfg)}

    def box_reg_loss(self, proposal_boxes: Tensor, gt_boxes: Tensor, pred_deltas: Tensor, gt_classes: Tensor) -> Tensor:
        if self.box_loss is None:
            return super().box_reg_loss(proposal_boxes, gt_boxes, pred_deltas, gt_classes)
        (rows,) = torch.where((gt_classes >= 0) & (gt_classes < self.num_classes))
        boxes = self._decode(pred_deltas, proposal_boxes, rows, gt_classes[rows])
        return self.box_loss(boxes, gt_boxes[rows]) / max(len(gt_classes), 1)  # over all regions, as the stock layers

    def inference(self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]) -> Detected:
        if self.nms is None:
            return super().inference(predictions, proposals)
        return self.detect(predictions[1], self.predict_probs(predictions, proposals), proposals)

    def predict_boxes(self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]) -> Any:
        caller = sys._getframe(1).f_locals.get("self") if self.nms and not self.training else None
        if isinstance(caller, CascadeROIHeads) and not isinstance(caller, CIoUCascadeROIHeads):
            raise UserError("CascadeROIHeads would ignore its layers' nms: set its _target_ to CIoUCascadeROIHeads.")
        return super().predict_boxes(predictions, proposals)

    def detect(self, deltas: Tensor, probabilities: list[Tensor], proposals: list[Instances]) -> Detected:
        """What `inference` returns, through our NMS."""
        assert self.nms is not None
        detections, origins = [], []
        for regions, scores, shifts in zip(proposals, probabilities, deltas.split([*map(len, proposals)]), strict=True):
            rows, labels = torch.where(scores[:, :-1] > self.test_score_thresh)  # the last column is the background
            # Only the boxes that pass are decoded: a few hundred, of one for each proposal and class.
            boxes = self._decode(shifts, regions.proposal_boxes.tensor, rows, labels)
            (finite,) = torch.where(boxes.isfinite().all(dim=1))
            rows, labels = rows[finite], labels[finite]
            candidates = Instances(
                regions.image_size, pred_boxes=Boxes(boxes[finite]), scores=scores[rows, labels], pred_classes=labels
            )
            candidates.pred_boxes.clip(regions.image_size)
            found, keep = self.nms(candidates, self.test_nms_thresh, self.test_topk_per_image, self.test_score_thresh)
            detections.append(found)
            origins.append(rows[keep])
        return detections, origins

    def _decode(self, deltas: Tensor, proposals: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        """Those rows' boxes for those classes, whether the regression is class-agnostic or not."""
        picked = deltas[rows] if deltas.shape[1] == 4 else deltas.unflatten(1, (-1, 4))[rows, labels]
        return self.box2box_transform.apply_deltas(picked, proposals[rows])


def _in_place_of(stock: FastRCNNOutputLayers, cfg: CfgNode) -> CIoUOutputLayers:
    """Our layers with the stock layers' weights, so that one seed starts both models alike."""
    shape = ShapeSpec(channels=stock.cls_score.in_features)
    with torch.random.fork_rng(devices=[]):
        ours = CIoUOutputLayers(cfg, shape, box2box_transform=stock.box2box_transform)
    ours.load_state_dict(stock.state_dict())
    return ours


class _WithOurLayers:
    """YAML configs have no key for the output layers, so the ROI heads swap them."""

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        arguments = super().from_config(cfg, input_shape)  # type: ignore[misc]
        if "box_predictors" in arguments:
            return arguments | {"box_predictors": [_in_place_of(stage, cfg) for stage in arguments["box_predictors"]]}
        return arguments | {"box_predictor": _in_place_of(arguments["box_predictor"], cfg)}


@ROI_HEADS_REGISTRY.register()
class CIoUStandardROIHeads(_WithOurLayers, StandardROIHeads):
    """Faster, Mask and Keypoint R-CNN. Masks and keypoints are computed from the boxes that our NMS returns."""


@ROI_HEADS_REGISTRY.register()
class CIoURes5ROIHeads(_WithOurLayers, Res5ROIHeads):
    """The C4 variants."""


@ROI_HEADS_REGISTRY.register()
class CIoUCascadeROIHeads(_WithOurLayers, CascadeROIHeads):
    """Cascade R-CNN, with the last stage's NMS. The stock heads never ask their layers for one."""

    def _forward_box(
        self, features: dict[str, Tensor], proposals: list[Instances], targets: list[Instances] | None = None
    ) -> Any:
        last = self.box_predictor[-1]
        if self.training or getattr(last, "nms", None) is None:
            return super()._forward_box(features, proposals, targets)
        maps, sizes = [features[name] for name in self.box_in_features], [each.image_size for each in proposals]
        by_stage = []
        for stage, layers in enumerate(self.box_predictor):
            predictions = self._run_stage(maps, proposals, stage)
            by_stage.append(layers.predict_probs(predictions, proposals))
            if layers is not last:
                proposals = self._create_proposals_from_boxes(layers.predict_boxes(predictions, proposals), sizes)
        means = [sum(scores) * (1 / len(by_stage)) for scores in zip(*by_stage, strict=True)]
        return last.detect(predictions[1], means, proposals)[0]
