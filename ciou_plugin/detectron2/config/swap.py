"""Applying the swap policy's changes to a Detectron2 config."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ciou_plugin.detectron2.config.report import report
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.detector import DetectorSettings
from ciou_plugin.hosts.swap import BASELINE_LOSS, LossChange, Swap, decide
from ciou_plugin.ops.loss_table import KINDS, LOSSES, in_brackets
from ciou_plugin.ops.options import NMSOptions
from ciou_plugin.ops.registry import unknown_loss

if TYPE_CHECKING:
    from ciou_plugin.detectron2.config.base import Detectron2Config, Head


def apply_swap(config: Detectron2Config, before: DetectorSettings, swap: Swap) -> list[str]:
    """Change a config whose detector is `before`. Returns what was chosen, and what could not be done."""
    changes, heads = decide(before, swap, config.option_keys), config.heads()
    for head in heads:
        if loss := changes.losses.get(head.loss_key):
            _set_loss(head, loss)
        if head.role != "rpn" and (nms := changes.nms.get(heads[-1].nms_key)):  # a cascade's stages all hold it
            _use_ours(head)
            head.set_nms(nms if isinstance(nms, NMSOptions) else None)
    for key, value in changes.values.items():
        config.set(key, value)
    for was, now in zip(before.losses, report(config).losses, strict=True):
        if was.rpn and was.key not in changes.losses and was.loss != now.loss:
            raise UserError(
                f"In a YAML config all losses share their settings, so this would also change the loss at {was.key}: "
                "give the RPN the same loss as the head, or smooth_l1."
            )
    return changes.remarks


def honour_thresholds(config: Detectron2Config) -> None:
    """Detectron2's own keys for the two thresholds must not go unread when an option sets them."""
    heads, keys = config.heads(), config.option_keys
    if not (heads and (head := heads[-1]).score_threshold_key):
        return
    section = head.score_threshold_key.rpartition(".")[0]
    for key in keys:
        name = key.rpartition(".")[2]
        if name in ("SCORE_THRESH_TEST", "NMS_THRESH_TEST") and f"{section}.{name}" not in keys:
            raise UserError(f"The option {key} would have no effect on this model: set {section}.{name}.")
    if head.nms and head.nms_threshold is not None and _options_for_stock_nms(config, head.nms_key):
        head.set_nms(replace(head.nms, iou_threshold=head.nms_threshold))


def options_for_other_nms(config: Detectron2Config) -> list[str]:
    """Those for one NMS, where a swap has put in the other."""
    if not (config.option_keys and (final := report(config).final)):
        return []
    if final.ours:
        return _options_for_stock_nms(config, final.key) if final.ours.iou_threshold != final.stock_threshold else []
    for_ours = [key for key in config.option_keys if key.startswith(f"{final.key}.")]
    return [key for key in for_ours if not key.lower().endswith(("max_num", "enabled"))]


def _options_for_stock_nms(config: Detectron2Config, nms_key: str) -> list[str]:
    """Those that set the stock NMS's threshold, unless another gives ours its own."""
    if f"{nms_key}.iou_threshold".lower() in map(str.lower, config.option_keys):
        return []
    return [key for key in config.option_keys if key.lower().endswith(("nms_thresh_test", "test_nms_thresh"))]


def _use_ours(head: Head) -> None:
    """Put our class in the stock one's place, so that the model computes what it did."""
    if head.is_ours:
        return
    head.use_ours()
    if head.loss == "ciou":
        head.set_loss("ciou", LOSSES["ciou-ungated"].settings)  # which is Detectron2's own CIoU
    if head.role != "rpn":
        head.set_nms(None)


def _set_loss(head: Head, change: LossChange) -> None:
    loss = change.loss
    if loss and not loss.ours and loss.name != BASELINE_LOSS:
        raise unknown_loss(loss.name, LOSSES)
    _use_ours(head)
    if loss and loss.name in KINDS:
        head.set_loss(loss.name, loss.settings)
    elif loss:  # the keys that all losses share are for ours alone
        head.set_loss(in_brackets(loss.name, loss.settings), {})
    head.set_weight(change.weight)
