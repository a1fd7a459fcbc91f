"""Applying the swap policy's changes to an MMDetection config."""

from collections.abc import Collection
from typing import Any

from mmdet.models.dense_heads import SSDHead, YOLACTHead, YOLOV3Head
from mmdet.models.task_modules import IoUCost
from mmdet.registry import TASK_UTILS
from mmengine import Config

from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.detector import HeadLoss, HeadNms, Loss
from ciou_plugin.hosts.swap import BASELINE_LOSS, Swap, decide
from ciou_plugin.mmdet.config.parts import DetectorParts, Part, add_import, lookup
from ciou_plugin.mmdet.config.report import WITHOUT_LOSS_BBOX, needs_decoding, report, stock_nms
from ciou_plugin.mmdet.heads import CompleteIoUYOLOV3Head
from ciou_plugin.mmdet.loss import CompleteIoUCost
from ciou_plugin.ops.loss_table import LOSSES
from ciou_plugin.ops.registry import unknown_loss

PLUGIN = "ciou_plugin.mmdet"


def apply_swap(cfg: Config, swap: Swap, fixed: Collection[str] = ()) -> list[str]:
    """Change a loaded config in place. Returns the remarks of `decide`."""
    parts, changes = DetectorParts(cfg), decide(report(cfg), swap, fixed)
    for head in parts.rpn + parts.heads:
        for name in head.family.losses:
            if change := changes.losses.get(f"{head.path}.{name}"):
                _set_loss(cfg, head, name, change)
                if change.loss and head.family.matches and head is parts.head:
                    _set_costs(parts, change.loss)
    for holder in parts.nms_holders:
        if nms := changes.nms.get(f"{holder.path}.nms"):
            _set_nms(parts, holder, nms)
    cfg.merge_from_dict(changes.values)
    if changes.losses or any(nms.ours for nms in changes.nms.values()):
        add_import(cfg, PLUGIN)
    return changes.remarks


def _host_type(name: str, part: Part) -> str:
    """Under another toolbox's scope, MMDetection's own classes need its prefix."""
    return name if part.scope in (None, "mmdet") else f"mmdet.{name}"


def _keywords(loss: Loss) -> dict[str, Any]:
    return {**({} if loss.name == "ciou" else {"kind": loss.name}), **loss.settings}


def _loss_settings(cfg: Config, head: Part, loss: Loss) -> dict[str, Any]:
    if loss.ours:
        return {"type": "CompleteIoULoss", **_keywords(loss)}
    if loss.name == BASELINE_LOSS:
        return {"type": _host_type("GIoULoss", head)}
    found = lookup(loss.name, scope=head.scope)
    is_hosts = found and found.__module__.startswith("mmdet.")
    if found is None or (is_hosts and ".losses." not in found.__module__):
        raise unknown_loss(loss.name, LOSSES)
    if not isinstance(found, type):
        raise UserError(f"{loss.name} is no class: put @ciou_plugin.register_loss(NAME) above it, and give that name.")
    with as_user_error(f"The loss {loss.name} cannot be built", "give its settings in brackets"):
        found(**loss.settings, loss_weight=1.0)
    if not is_hosts and found.__module__ != "__main__":
        add_import(cfg, found.__module__)
    return {"type": _host_type(loss.name, head) if is_hosts and "." not in loss.name else loss.name, **loss.settings}


def _set_loss(cfg: Config, head: Part, name: str, change: HeadLoss) -> None:
    present = head.get(name)
    if change.loss is None:
        head.settings[name] = {**present, "loss_weight": change.weight}
        return
    new = _loss_settings(cfg, head, change.loss)
    is_yolo, on_deltas = issubclass(head.cls, YOLOV3Head), needs_decoding(head)
    old = present or (head.get("loss_xy") if is_yolo else None) or {}
    if (reduction := head.reduction or old.get("reduction", "mean")) != "mean":
        new["reduction"] = reduction
    head.settings[name] = {**new, "loss_weight": change.weight}
    if on_deltas:
        head.settings.reg_decoded_bbox = True  # so that the loss sees boxes, not encoded deltas
    if is_yolo and not issubclass(head.cls, CompleteIoUYOLOV3Head):
        head.settings.update(loss_xy=None, loss_wh=None)  # the box loss takes their place
    if issubclass(head.cls, WITHOUT_LOSS_BBOX):
        head.extend()


def _set_costs(parts: DetectorParts, loss: Loss) -> None:
    """A loss that is not ours has no cost of its own, and is matched by GIoU, as in the host's configs."""
    new = {"type": _host_type("IoUCost", parts.detector), "iou_mode": "giou"}
    if loss.ours:  # a cost keeps no running mean
        new = {"type": "CompleteIoUCost", **({"kind": "wiou"} if loss.name == "wiou" else _keywords(loss))}
    for stage in parts.detector.children("train_cfg.rcnn") or parts.detector.children("train_cfg"):
        for cost in stage.children("assigner.match_costs"):
            if cost.is_a(IoUCost, CompleteIoUCost, registry=TASK_UTILS):
                weight = cost.settings.get("weight", 1.0)
                cost.settings.clear()
                cost.settings.update(new, weight=weight)


def _set_nms(parts: DetectorParts, holder: Part, nms: HeadNms) -> None:
    """Beside ours, a config keeps the host's NMS as `stock_nms`.

    MMDetection never reads that key. It survives the dump in a work folder or a checkpoint, which `_base_` does not.
    """
    old, stock = holder.settings.get("nms") or {}, stock_nms(parts.cfg, holder)
    if nms.ours is None:
        shared = {"class_agnostic": old.get("class_agnostic"), "max_num": nms.max_num, "min_score": nms.min_score}
        holder.settings.nms = stock and {**stock, **{key: value for key, value in shared.items() if value is not None}}
    else:
        if issubclass(parts.head.cls, YOLACTHead | SSDHead):  # one ignores `nms`, one cannot predict in 3.3.0
            parts.head.extend()
        holder.settings.nms = {"type": "ClusterNMS", **nms.ours.in_effect()}
        holder.settings.stock_nms = stock
