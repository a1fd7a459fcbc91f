"""Complete-IoU box loss and NMS. Importing this package imports no host, and torch only on first use."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

# OpenCV turns on OpenMP's dynamic teams when it loads, and torch's convolution backward then hangs on a busy machine.
os.environ.setdefault("OPENCV_FOR_OPENMP_DYNAMIC_DISABLE", "1")

if TYPE_CHECKING:
    from ciou_plugin.ops import box_overlap, ciou_loss, cluster_nms, diou_loss, giou_loss, iou_loss

__all__ = ["box_overlap", "ciou_loss", "cluster_nms", "diou_loss", "giou_loss", "iou_loss"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module("ciou_plugin.ops"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
