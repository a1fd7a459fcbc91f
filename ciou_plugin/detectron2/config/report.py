"""Reading a Detectron2 config's losses, NMS, threshold and cap, without building its model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ciou_plugin.detectron2.loss import take_loss
from ciou_plugin.hosts.detector import RCNN_CAVEAT, DetectorSettings, HeadLoss, HeadNms, Loss, Weight
from ciou_plugin.ops.options import NMSOptions

if TYPE_CHECKING:
    from ciou_plugin.detectron2.config.base import Detectron2Config, Head

PUBLISHED_WEIGHTS = {
    "rpn": Weight(2.0, "Detectron2's mask_rcnn_R_50_FPN_1x_giou", RCNN_CAVEAT),
    "roi": Weight(10.0, "Detectron2's mask_rcnn_R_50_FPN_1x_giou", RCNN_CAVEAT),
    "dense": Weight(1.0, "torchvision's retinanet_resnet50_fpn_v2"),
}


def report(config: Detectron2Config) -> DetectorSettings:
    heads, problems = config.heads(), tuple(config.problems())
    if not heads or heads[-1].ours is None:
        reason = "its model has no box head of a known class"
        if heads:
            name = heads[-1].component.__name__
            reason = f"{name} is neither a stock class for axis-aligned boxes nor derived from ours"
        return DetectorSettings(no_loss=reason, no_nms=reason, problems=problems)
    last = heads[-1]
    losses = tuple(_loss(head, rpn=head.role == "rpn" and last.role != "rpn") for head in heads if head.ours)
    if last.role == "rpn":
        no_nms = "this model has only the RPN's, whose scores are logits"
        return DetectorSettings(losses, no_nms=no_nms, problems=problems)
    ours = last.nms or NMSOptions()
    nms = HeadNms(last.nms_key, last.nms, "nms", last.nms_threshold, ours.max_num, ours.min_score, ours.class_agnostic)
    return DetectorSettings(
        losses=losses,
        nms=(nms,),
        score_threshold=last.score_threshold,
        score_threshold_key=last.score_threshold_key,
        cap_key=last.cap_key,
        limits=tuple(limit for head in heads if head is last or head.role == "rpn" for limit in head.limits),
        problems=problems,
    )


def _loss(head: Head, rpn: bool) -> HeadLoss:
    ours = take_loss(head.loss, dict(head.loss_settings)) if head.is_ours else None  # refuses a wrong name or setting
    loss = Loss(ours.kind, True, ours.changed) if ours else Loss(head.loss)
    published = PUBLISHED_WEIGHTS[head.role] if head.loss == "smooth_l1" else None
    return HeadLoss(head.loss_key, loss, head.weight, published, rpn)
