"""Box losses and NMS. Imports no host, and torch only on first use, so that `options` loads without it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ciou_plugin.ops.losses import ciou_loss, diou_loss, giou_loss, iou_loss
    from ciou_plugin.ops.nms import cluster_nms
    from ciou_plugin.ops.overlap import box_overlap

__all__ = ["box_overlap", "ciou_loss", "cluster_nms", "diou_loss", "giou_loss", "iou_loss"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"box_overlap": "overlap", "cluster_nms": "nms"}.get(name, "losses")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
