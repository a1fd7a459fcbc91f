"""Our losses, under the names that Detectron2's `box_reg_loss_type` takes, and their settings in its configs."""

from typing import Any

from detectron2.config import CfgNode

from ciou_plugin.ops.loss_module import BoxLoss
from ciou_plugin.ops.loss_table import KINDS, SETTINGS, parse_loss

HOST_LOSSES = ("giou", "smooth_l1")
OLD_MOMENTUM = 0.01  # the default of release 0.2.0, which its dumps hold whatever their loss


def take_loss(name: str, keywords: dict[str, Any], host_losses: tuple[str, ...] = HOST_LOSSES) -> BoxLoss | None:
    """Our loss of that kind, summed over pairs of boxes, or None for a loss that is left to Detectron2.

    The losses' settings are removed from a constructor's `keywords`, which leaves those of the stock class. All of a
    model's losses share them, so each takes only its kind's. A loss that Detectron2 has too is ours once one of those
    differs from its default, as for GIoU with a `power`. Settings in brackets after the name are this loss's own.
    """
    loss, settings = parse_loss(name), {key: keywords.pop(key, default) for key, default in SETTINGS.items()}
    changed = {key: settings[key] for key in KINDS.get(loss.kind, ()) if settings[key] != SETTINGS[key]}
    return None if name in host_losses and not changed else BoxLoss(loss.kind, "sum", **{**changed, **loss.settings})


def loss_settings(cfg: CfgNode) -> dict[str, Any]:
    model = cfg.MODEL
    settings = {name: model.CIOU[name.upper()] for name in SETTINGS}
    names = [part.BBOX_REG_LOSS_TYPE for part in (model.RPN, model.ROI_BOX_HEAD, model.RETINANET)]
    if settings["momentum"] == OLD_MOMENTUM and ("wiou" not in names or settings["version"] == 1):
        settings["momentum"] = SETTINGS["momentum"]
    return settings
