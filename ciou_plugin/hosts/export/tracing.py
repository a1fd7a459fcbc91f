"""Tracing a detector into the contents of an ONNX file."""

import inspect
import io
import json
import tempfile
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.export import refusal

OPSET = 17
BY_TRACING: dict[str, Any] = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
PLAIN_LAYERS = "train a model whose layers ONNX has operators for"
MAX_WEIGHT_BYTES = 2_000_000_000  # ONNX holds 2 GiB in one file
EXAMPLE_SIZE = (90, 310)  # unlike that of any image in the check, so that a size which the trace froze shows there
ROW_SHAPES: dict[str, Any] = {
    "boxes": [4],
    "scores": [],
    "labels": [],
    "masks": ["height", "width"],
}
NOT_WITH_FIXED_SHAPES = {"Loop", "If", "NonZero", "ScatterND", "ScatterElements", "CumSum"}


def to_onnx(module: Any, metadata: Mapping[str, Any], shape: tuple[int, ...] | None = None) -> bytes:
    """`module` is an `AnySize`, or a `FixedShape` with its input's `shape`. Metadata is stored as JSON."""
    if sum(each.numel() * each.element_size() for each in module.state_dict().values()) > MAX_WEIGHT_BYTES:
        raise refusal("its weights are more than the 2 GB that one ONNX file holds", "export a smaller model")
    example = torch.randint(256, shape or (*EXAMPLE_SIZE, 3), generator=torch.Generator().manual_seed(0))
    try:
        if shape:
            model = _trace(module, example.float(), input_names=["images"])
        else:
            axes = {"image": {0: "height", 1: "width"}}
            model = _trace(module, example.byte(), input_names=["image"], dynamic_axes=axes)
    except UserError:
        raise
    except Exception:
        images = example if shape else module.preparation.resized(torch.zeros(1, 3, *EXAMPLE_SIZE))[0]
        _blame_layers(module.network, module.preparation.normalised(images))
        raise
    if foreign := sorted({f"{node.domain}::{node.op_type}" for node in model.graph.node if node.domain}):
        raise refusal(f"its network needs {', '.join(foreign)}, which is no standard ONNX operator", PLAIN_LAYERS)
    rows = (shape[0], module.cap) if shape else ("detections",)
    for output, (name, row) in zip(model.graph.output, ROW_SHAPES.items(), strict=False):
        model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
        output.CopyFrom(onnx.helper.make_tensor_value_info(name, output.type.tensor_type.elem_type, [*rows, *row]))
    if shape:
        model = _folded(model)
    model.producer_name, model.producer_version = "ciou-plugin", version("ciou-plugin")
    about = {"ciou_format": 2 if shape else 1, **metadata}
    onnx.helper.set_model_props(model, {key: json.dumps(value, ensure_ascii=False) for key, value in about.items()})
    return model.SerializeToString()


def _trace(module: nn.Module, example: Tensor, **keywords: Any) -> onnx.ModelProto:
    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of each check of a shape in the host. Our own check finds those that matter
        torch.onnx.export(module.eval(), (example,), file, opset_version=OPSET, **BY_TRACING, **keywords)
    return onnx.load_from_string(file.getvalue())


def _blame_layers(network: Any, inputs: Tensor) -> None:
    """A failure is the user's to fix only if the model's layers also fail without our steps around them."""
    alone: Any = nn.ModuleList([network])
    alone.forward = network.layers
    with as_user_error("torch cannot export this network", PLAIN_LAYERS):
        _trace(alone, inputs)


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """With all that does not depend on the image worked out. At this level ONNX Runtime keeps to standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath = path = str(Path(scratch, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        model.graph.CopyFrom(onnx.load(path).graph)
    if found := NOT_WITH_FIXED_SHAPES & {node.op_type for node in model.graph.node}:
        raise refusal(f"its layers need {min(found)}, which a file of fixed shapes must not have", "leave `size` out")
    return model
