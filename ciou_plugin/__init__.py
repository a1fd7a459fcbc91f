"""Complete-IoU box loss and NMS. Importing this package imports no host, and torch only on first use."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from ciou_plugin.ops.loss_table import KINDS

# OpenCV turns on OpenMP's dynamic teams when it loads, and torch's convolution backward then hangs on a busy machine.
os.environ.setdefault("OPENCV_FOR_OPENMP_DYNAMIC_DISABLE", "1")

if TYPE_CHECKING:
    from ciou_plugin.ops.loss_module import BoxLoss as BoxLoss
    from ciou_plugin.ops.losses import *  # noqa: F403
    from ciou_plugin.ops.multiclass_nms import multiclass_cluster_nms as multiclass_cluster_nms
    from ciou_plugin.ops.nms import cluster_nms as cluster_nms
    from ciou_plugin.ops.options import MERGE_ONLY_OPTIONS as MERGE_ONLY_OPTIONS
    from ciou_plugin.ops.options import RECIPE_OPTIONS as RECIPE_OPTIONS
    from ciou_plugin.ops.overlap import box_overlap as box_overlap

# Each public name, and the module of ops/ that holds it.
_MODULES = {
    **{f"{kind}_loss": "losses" for kind in ("box", *KINDS)},
    "BoxLoss": "loss_module",
    "box_overlap": "overlap",
    "cluster_nms": "nms",
    "multiclass_cluster_nms": "multiclass_nms",
    "MERGE_ONLY_OPTIONS": "options",
    "RECIPE_OPTIONS": "options",
}
if not TYPE_CHECKING:  # a type checker cannot read a computed list
    __all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.ops.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
