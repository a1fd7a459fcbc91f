"""How the settings of our losses reach a component: as keywords, or from `MODEL.CIOU`."""

from __future__ import annotations

from typing import Any

from detectron2.config import CfgNode

from ciou_plugin.ops.loss_table import SETTINGS


def loss_settings(cfg: CfgNode) -> dict[str, Any]:
    return {name: cfg.MODEL.CIOU[name.upper()] for name in SETTINGS}


def take_loss_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    """Remove them from a constructor's keywords, which leaves those of the stock class."""
    return {name: keywords.pop(name, default) for name, default in SETTINGS.items()}
