"""Putting a box loss into a config, wherever it belongs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mmdet.models import losses as stock
from mmdet.models.dense_heads import SSDHead, YOLOV3Head
from mmdet.models.task_modules import IoUCost
from mmdet.registry import TASK_UTILS

from ciou_plugin.hosts.protocol import LossName
from ciou_plugin.mmdet.config.parts import Anatomy, Part, is_a
from ciou_plugin.mmdet.config.writing import literal
from ciou_plugin.mmdet.families import OTHER_DENSE
from ciou_plugin.mmdet.heads import CompleteIoUYOLOV3Head
from ciou_plugin.mmdet.loss import CompleteIoUCost

# The keywords of our loss and cost. The baseline, "giou", uses MMDetection's own classes.
KEYWORDS: dict[str, dict[str, Any]] = {
    "ciou": {},
    "ciou-ungated": {"aspect_gate": 0.0},
    "diou": {"kind": "diou"},
    "iou": {"kind": "iou"},
}
COORDINATE_LOSSES = (stock.L1Loss, stock.SmoothL1Loss, stock.BalancedL1Loss, stock.MSELoss, stock.GHMR)
WITHOUT_SEAM = (SSDHead, YOLOV3Head)


def obstacle(anatomy: Anatomy, loss: LossName | None) -> str:
    """Why the detector cannot take the loss, or with None a new weight for its own. Empty where it can."""
    if reason := anatomy.obstacle("no_loss"):
        return reason
    for head in anatomy.heads:
        if head.get("with_reg") is False:
            return f"{head.name} regresses no boxes"
        if loss is not None and issubclass(head.cls, WITHOUT_SEAM):
            known = (*WITHOUT_SEAM, CompleteIoUYOLOV3Head)
            if not any(getattr(head.cls, "loss_by_feat", None) is base.loss_by_feat for base in known):
                return f"{head.name} has a loss_by_feat of its own, with no place for a box loss"
        elif missing := [key for key in head.family.losses if not head.get(key)]:
            return f"{head.name} has no {missing[0]}"
        elif head.family is OTHER_DENSE and is_a(head.get("loss_bbox"), COORDINATE_LOSSES):
            return f"{head.name} is of no known family, and its L1-like loss may be given offsets, not boxes"
    return ""


def swap_loss(anatomy: Anatomy, loss: LossName | None, weight: float | None) -> Iterator[str]:
    """Change the config, and yield a line for each change."""
    for head in anatomy.heads:
        if loss is not None:
            yield from _set_type(head, loss, explain_weight=weight is None)
        if weight is not None:
            yield from _set_weight(head, weight)
    if loss is not None and anatomy.heads[-1].family.matches:
        for train_cfg in anatomy.detector.children("train_cfg"):
            yield from _set_costs(train_cfg, loss)


def _set_type(head: Part, loss: LossName, explain_weight: bool) -> Iterator[str]:
    family, flag = head.family, head.get("reg_decoded_bbox")
    if flag is None and issubclass(head.cls, SSDHead):  # our SSD head decodes for any loss that it is given
        flag = bool(head.get("loss_bbox"))
    on_deltas = family.needs_flag and not flag
    for key in family.losses:
        old = head.get(key) or (head.get("loss_xy") if issubclass(head.cls, YOLOV3Head) else {"type": "SmoothL1Loss"})
        new: dict[str, Any] = {"type": "GIoULoss"} if loss == "giou" else {"type": "CompleteIoULoss", **KEYWORDS[loss]}
        if old.get("reduction", "mean") != "mean":
            new["reduction"] = old["reduction"]
        other_scale = on_deltas or not head.get(key) or is_a(old, COORDINATE_LOSSES)
        new["loss_weight"] = family.weight.value if other_scale else old.get("loss_weight", 1.0)
        if new != old:
            was = f"{old['type']} -> " if head.get(key) else ""
            head.settings[key] = new
            yield f"{head.path}.{key}: {was}{literal(new)}."
        if other_scale and explain_weight:
            yield f"The weight {family.weight.value:g} follows {family.weight.source}: the old loss had another scale."
    if on_deltas:
        head.settings.reg_decoded_bbox = True
        yield f"{head.path}.reg_decoded_bbox: True, so that the loss sees boxes, not encoded deltas."
    if issubclass(head.cls, YOLOV3Head) and not issubclass(head.cls, CompleteIoUYOLOV3Head):
        head.settings.update(loss_xy=None, loss_wh=None)
        yield f"{head.path}.loss_xy and loss_wh: None, as the box loss takes their place."
    if issubclass(head.cls, WITHOUT_SEAM):
        yield from head.extend()


def _set_weight(head: Part, weight: float) -> Iterator[str]:
    """The first loss gets `weight`, and a refinement loss keeps its ratio to the first."""
    old = {key: head.get(key).get("loss_weight", 1.0) for key in head.family.losses}
    first = old[head.family.losses[0]]
    for key, was in old.items():
        new = weight if was == first or not first else weight * was / first
        if new != was:
            head.settings[key] = {**head.get(key), "loss_weight": new}
            yield f"{head.path}.{key}.loss_weight: {new:g}."


def _set_costs(train_cfg: Part, loss: LossName) -> Iterator[str]:
    new = {"type": "IoUCost", "iou_mode": "giou"} if loss == "giou" else {"type": "CompleteIoUCost", **KEYWORDS[loss]}
    for stage in train_cfg.children("rcnn") or [train_cfg]:
        for cost in (cost for assigner in stage.children("assigner") for cost in assigner.children("match_costs")):
            old, wanted = dict(cost.settings), {**new, "weight": cost.settings.get("weight", 1.0)}
            if is_a(old, (IoUCost, CompleteIoUCost), TASK_UTILS) and old != wanted:
                cost.settings.clear()
                cost.settings.update(wanted)
                yield f"{cost.path}: {old['type']} -> {literal(wanted)}, so that matching follows the loss."
