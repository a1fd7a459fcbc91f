"""`ClusterNMS` through MMDeploy, whose rewritten heads refuse it, or take it for plain NMS.

MMDeploy's `torch2onnx` gets the graph of `ciou export` in place of those heads, with MMDeploy's inputs and outputs. Any
other way in which MMDeploy would trace such a model is refused. Nothing here imports MMDeploy unless it is in use.
"""

import sys
import traceback
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.keys import value_at
from ciou_plugin.mmdet.nms import is_ours

BACKENDS = ("onnxruntime", "openvino", "default")
LEAST_OPSET = 16  # the first with a scatter that adds
OTHER_WAYS = "use its torch2onnx for ONNX Runtime or OpenVINO, or `ciou export`, or a config with the stock NMS"


def connect(model: Any) -> Any:
    """Call it for each model that is built with our types. Returns the model."""
    if "mmdeploy" in sys.modules:
        _register()
    if _has_our_nms(model):
        model.backbone.register_forward_pre_hook(_refuse_other_tracing)
    return model


def _has_our_nms(model: Any) -> bool:
    if not isinstance(getattr(model, "backbone", None), nn.Module):  # it is no detector
        return False
    test_cfgs = (getattr(part, "test_cfg", None) for part in model.modules())
    return any(isinstance(cfg, Mapping) and is_ours(cfg.get("nms")) for cfg in test_cfgs)


def _refuse_other_tracing(*_: Any) -> None:
    if torch.jit.is_tracing():
        callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))}
        if __name__ not in callers and any(name.startswith("mmdeploy.") for name in callers):
            raise UserError(
                "MMDeploy would lose this model's ClusterNMS: import MMDeploy before the model is built, and "
                f"{OTHER_WAYS}."
            )


@cache
def _register() -> None:
    from mmdeploy.core import FUNCTION_REWRITER

    FUNCTION_REWRITER.register_rewriter("torch.onnx.export")(_export)


def _export(model: Any, args: Any, *more: Any, **keywords: Any) -> Any:
    """What `torch.onnx.export` is while MMDeploy's rewriters are in place."""
    from mmdeploy.core import FUNCTION_REWRITER
    from mmdeploy.utils import get_backend, get_backend_config, get_partition_config

    from ciou_plugin.mmdet.engine.export import for_mmdeploy
    from ciou_plugin.progress import note

    context = FUNCTION_REWRITER.get_context("torch.onnx.export")
    if not _has_our_nms(model):
        return context.origin_func(model, args, *more, **keywords)
    if (backend := get_backend(context.cfg).value) not in BACKENDS:
        raise UserError(f"ClusterNMS needs loops and sizes that MMDeploy's {backend} back end lacks: {OTHER_WAYS}.")
    if get_backend_config(context.cfg).get("precision", "fp32") != "fp32":
        raise UserError(
            "MMDeploy's conversion to float16 breaks the graph of ClusterNMS: remove precision, or convert the "
            "file that `ciou export --size` writes, which holds in float16."
        )
    if get_partition_config(context.cfg):
        raise UserError("A partition of this model would lose its ClusterNMS: remove partition_config.")
    if len(args if isinstance(args, Tensor) else args[0]) != 1:
        raise UserError("A model with ClusterNMS is exported for one image at a time: give MMDeploy one image.")
    if keywords["opset_version"] < LEAST_OPSET:
        note(f"ClusterNMS needs opset {LEAST_OPSET}, which takes the place of {keywords['opset_version']}.")
        keywords["opset_version"] = LEAST_OPSET
    axes = keywords.get("dynamic_axes") or {}
    if any(0 in own for own in axes.values()):
        note("A model with ClusterNMS takes one image at a time, so its batch size is fixed at 1.")
        keywords["dynamic_axes"] = {name: _without_batch(own) for name, own in axes.items()}
    pastes = value_at(context.cfg, "codebase_config.post_processing.export_postprocess_mask", False)
    return context.origin_func(for_mmdeploy(model, pastes), args, *more, **keywords)


def _without_batch(axes: Any) -> Any:
    return {axis: name for axis, name in axes.items() if axis} if isinstance(axes, Mapping) else [*filter(None, axes)]
