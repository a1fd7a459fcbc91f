"""Complete-IoU box loss and NMS. Importing this package imports no host, and torch only on first use."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ciou_plugin.ops.loss_table import KINDS

# OpenCV turns on OpenMP's dynamic teams when it loads, and torch's convolution backward then hangs on a busy machine.
os.environ.setdefault("OPENCV_FOR_OPENMP_DYNAMIC_DISABLE", "1")

if TYPE_CHECKING:  # for type checkers, to which `as` makes a name public. At run time, see `__getattr__`
    from ciou_plugin.data.records import Detections as Detections
    from ciou_plugin.engine.detect import detect as detect
    from ciou_plugin.engine.detector import Detector as Detector
    from ciou_plugin.engine.detector import load as load
    from ciou_plugin.engine.evaluate import evaluate as evaluate
    from ciou_plugin.engine.export import export as export
    from ciou_plugin.engine.train import train as train
    from ciou_plugin.errors import UserError as UserError
    from ciou_plugin.experiments.compare.run import compare as compare
    from ciou_plugin.experiments.tune.run import tune_nms as tune_nms
    from ciou_plugin.hosts.config import Config as Config
    from ciou_plugin.hosts.discovery import load_config as load_config
    from ciou_plugin.hosts.recipes import recipe as recipe
    from ciou_plugin.ops.loss_module import BoxLoss as BoxLoss
    from ciou_plugin.ops.losses import *  # type: ignore[assignment]  # noqa: F403
    from ciou_plugin.ops.nms import cluster_nms as cluster_nms
    from ciou_plugin.ops.nms import multiclass_cluster_nms as multiclass_cluster_nms
    from ciou_plugin.ops.options import MERGE_ONLY_OPTIONS as MERGE_ONLY_OPTIONS
    from ciou_plugin.ops.options import RECIPE_OPTIONS as RECIPE_OPTIONS
    from ciou_plugin.ops.registry import register_loss as register_loss

# Each public name, and the module that holds it.
_MODULES = {
    **{f"{kind}_loss": "ops.losses" for kind in ("box", *KINDS)},
    "BoxLoss": "ops.loss_module",
    "box_overlap": "ops.losses",
    "cluster_nms": "ops.nms",
    "multiclass_cluster_nms": "ops.nms",
    "MERGE_ONLY_OPTIONS": "ops.options",
    "RECIPE_OPTIONS": "ops.options",
    "register_loss": "ops.registry",
    "Config": "hosts.config",
    "load_config": "hosts.discovery",
    "recipe": "hosts.recipes",
    "Detections": "data.records",
    "Detector": "engine.detector",
    "load": "engine.detector",
    "detect": "engine.detect",
    "train": "engine.train",
    "evaluate": "engine.evaluate",
    "export": "engine.export",
    "tune_nms": "experiments.tune.run",
    "compare": "experiments.compare.run",
    "UserError": "errors",
}
if not TYPE_CHECKING:  # a type checker cannot read a computed list
    __all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
