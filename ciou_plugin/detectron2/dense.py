"""The parts that predict a box at every anchor: RetinaNet, FCOS and the RPN.

Their `losses` methods are all of a piece, so each subclass calls its parent and replaces the box entry. The
parent's own box loss is then computed on detached deltas, with no backward pass, and dropped.
"""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY, PROPOSAL_GENERATOR_REGISTRY, RetinaNet
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ciou_plugin.detectron2.loss import loss_settings, take_loss
from ciou_plugin.detectron2.nms import ClusterNMS, nms_from_config


def _loss_of_positives(
    part: Any, anchors: list[Boxes], deltas: list[Tensor], targets: list[Any], positive: Tensor
) -> Tensor:
    """The part's summed box loss where `positive` (images x anchors) holds. Only those anchors are decoded."""
    images, rows = torch.where(positive)
    shifts = torch.cat(deltas, dim=1)[images, rows]
    boxes = part.box2box_transform.apply_deltas(shifts, Boxes.cat(anchors).tensor[rows])
    truth = torch.stack([each.tensor if isinstance(each, Boxes) else each for each in targets])  # FCOS passes Boxes
    return part.box_loss(boxes, truth[images, rows])


class _WithOurLoss:
    """What RetinaNet and the RPN share. Where our loss runs, the stock class computes smooth L1, which is dropped."""

    @configurable
    def __init__(self, *, box_reg_loss_type: str = "smooth_l1", **stock: Any) -> None:
        loss = take_loss(box_reg_loss_type, stock)
        super().__init__(box_reg_loss_type="smooth_l1" if loss else box_reg_loss_type, **stock)  # type: ignore[call-arg]
        self.box_loss = loss


class OneStageMixin:
    """What RetinaNet and FCOS share. It comes before the stock class among the bases."""

    box_entry: str  # the box loss's key among the losses

    def __init__(self, *, box_reg_loss_weight: float = 1.0, nms: ClusterNMS | None = None, **stock: Any) -> None:
        super().__init__(**stock)
        self.box_reg_loss_weight, self.nms = box_reg_loss_weight, nms

    def losses(self: Any, anchors: list[Boxes], *lists: list[Any]) -> dict[str, Tensor]:
        pred_logits, gt_labels, pred_deltas, gt_boxes, *rest = lists
        deltas = pred_deltas if self.box_loss is None else [each.detach() for each in pred_deltas]
        losses = super().losses(anchors, pred_logits, gt_labels, deltas, gt_boxes, *rest)  # type: ignore[misc]
        if self.box_loss is not None:
            labels = torch.stack(gt_labels)
            positive = (labels >= 0) & (labels != self.num_classes)
            total = _loss_of_positives(self, anchors, pred_deltas, gt_boxes, positive)
            losses[self.box_entry] = total / self.loss_normalizer  # the running mean that the parent has just updated
        losses[self.box_entry] = losses[self.box_entry] * self.box_reg_loss_weight
        return losses

    def inference_single_image(
        self: Any, anchors: list[Boxes], box_cls: list[Tensor], box_delta: list[Tensor], image_size: tuple[int, int]
    ) -> Instances:
        if self.nms is None:
            return super().inference_single_image(anchors, box_cls, box_delta, image_size)  # type: ignore[misc]
        candidates = self._decode_multi_level_predictions(
            anchors, box_cls, box_delta, self.test_score_thresh, self.test_topk_candidates, image_size
        )
        return self.nms(candidates, self.test_nms_thresh, self.max_detections_per_image, self.test_score_thresh)[0]


@META_ARCH_REGISTRY.register()
class CIoURetinaNet(_WithOurLoss, OneStageMixin, RetinaNet):
    """`RetinaNet` with our losses beside its "giou" and "smooth_l1", and a weight for any of them."""

    box_entry = "loss_box_reg"

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        ours = {"box_reg_loss_weight": cfg.MODEL.RETINANET.BBOX_REG_LOSS_WEIGHT, "nms": nms_from_config(cfg)}
        return super().from_config(cfg) | loss_settings(cfg) | ours


class CIoUFCOS(OneStageMixin, FCOS):
    """`FCOS` with a choice of box loss and a weight for it. Like the stock class, it is for LazyConfig alone."""

    box_entry = "loss_fcos_loc"

    def __init__(self, *, box_reg_loss_type: str = "giou", **stock: Any) -> None:
        loss = take_loss(box_reg_loss_type, stock, host_losses=("giou",))
        super().__init__(**stock)
        self.box_loss = loss


@PROPOSAL_GENERATOR_REGISTRY.register()
class CIoURPN(_WithOurLoss, RPN):
    """`RPN` with our losses beside its "giou" and "smooth_l1". Its NMS is stock: its scores are logits."""

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | loss_settings(cfg)

    def losses(self, anchors: list[Boxes], *lists: list[Tensor]) -> dict[str, Tensor]:
        pred_logits, gt_labels, pred_deltas, gt_boxes = lists
        deltas = pred_deltas if self.box_loss is None else [each.detach() for each in pred_deltas]
        losses = super().losses(anchors, pred_logits, gt_labels, deltas, gt_boxes)
        if self.box_loss is not None:
            total = _loss_of_positives(self, anchors, pred_deltas, gt_boxes, torch.stack(gt_labels) == 1)
            weight = self.loss_weight.get("loss_rpn_loc", 1.0)
            losses["loss_rpn_loc"] = total * (weight / (self.batch_size_per_image * len(gt_labels)))
        return losses
