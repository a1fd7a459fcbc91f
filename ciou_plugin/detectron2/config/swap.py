"""Applying the swap policy's changes to a Detectron2 config."""

from __future__ import annotations

from collections.abc import Collection

from ciou_plugin.detectron2.config.base import Config, Site
from ciou_plugin.detectron2.config.report import report
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.swap import BASELINE_LOSS, LossChange, Swap, decide
from ciou_plugin.ops.loss_table import LOSSES
from ciou_plugin.ops.options import NMSOptions


def apply_swap(config: Config, swap: Swap, fixed: Collection[str] = ()) -> None:
    """Change a loaded config, which lists each change, and each part that could not be changed."""
    if swap == Swap():
        return
    before, sites = report(config), config.sites()
    changes = decide(before, swap, fixed)
    for site in sites:
        if loss := changes.losses.get(site.loss_key):
            _set_loss(site, loss)
        if site.role != "rpn" and (nms := changes.nms.get(sites[-1].nms_key)):  # a cascade's stages all hold it
            _use_ours(site)
            site.set_nms(nms if isinstance(nms, NMSOptions) else None)
    for key, value in changes.values.items():
        config.set(key, value)
    for was, now in zip(before.losses, report(config).losses, strict=True):
        if was.rpn and was.key not in changes.losses and was.loss != now.loss:
            raise UserError(
                f"In a YAML config all losses share their settings, so this would also change the loss at {was.key}: "
                "give the RPN the same loss as the head, or smooth_l1."
            )
    config.changes += changes.remarks


def _use_ours(site: Site) -> None:
    """Put our class in the stock one's place, so that the model computes what it did."""
    if site.is_ours:
        return
    site.use_ours()
    if site.loss == "ciou":
        site.set_loss("ciou", LOSSES["ciou-ungated"].settings)  # which is Detectron2's own CIoU
    if site.role != "rpn":
        site.set_nms(None)


def _set_loss(site: Site, change: LossChange) -> None:
    loss = change.loss
    if loss and not loss.ours and loss.name != BASELINE_LOSS:
        raise UserError(
            f"No loss is called {loss.name!r}, and Detectron2 registers none: choose from {', '.join(LOSSES)}."
        )
    _use_ours(site)
    if loss:
        site.set_loss(loss.name, loss.settings)
    site.set_weight(change.weight)
