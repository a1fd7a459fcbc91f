"""Tracing a detector into the contents of an ONNX file."""

import inspect
import io
import json
import tempfile
import warnings
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from ciou_plugin.errors import as_user_error
from ciou_plugin.hosts.export import refusal
from ciou_plugin.hosts.export.network import Network
from ciou_plugin.hosts.export.predictor import open_session

OPSET = 17
BY_TRACING: dict[str, Any] = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
PLAIN_LAYERS = "train a model whose layers ONNX has operators for"
MAX_WEIGHT_BYTES = 2_000_000_000  # ONNX holds 2 GiB in one file
EXAMPLE_SIZE = (90, 310)  # unlike that of any image in the check, so that a size which the trace froze shows there
ROW_SHAPES: dict[str, Any] = {"boxes": [4], "scores": [], "labels": [], "masks": ["height", "width"]}
NOT_WITH_FIXED_SHAPES = {"Loop", "If", "NonZero", "ScatterND", "ScatterElements", "CumSum"}


def to_onnx(network: Network, metadata: Mapping[str, Any], shape: tuple[int, ...] | None = None) -> bytes:
    """The input's `shape` asks for fixed shapes, with the cap and the candidates that the metadata gives."""
    if sum(each.nbytes for each in network.model.state_dict().values()) > MAX_WEIGHT_BYTES:
        raise refusal("its weights are more than the 2 GB that one ONNX file holds", "export a smaller model")

    def fixed_shape(images: Tensor) -> Any:
        return network.fixed_shape(images, metadata["candidates"], metadata["max_detections"])

    try:
        if shape:
            model = _trace(network, fixed_shape, torch.zeros(shape), input_names=["images"])
        else:
            example, axes = torch.zeros(*EXAMPLE_SIZE, 3).byte(), {"image": {0: "height", 1: "width"}}
            model = _trace(network, network.any_size, example, input_names=["image"], dynamic_axes=axes)
    except Exception:
        # A failure is the user's to fix only if the model's layers also fail without our steps around them.
        first = network.preparation
        inputs = first.normalised(torch.zeros(shape)) if shape else first.blank_input(EXAMPLE_SIZE)
        with as_user_error("torch cannot export this network", PLAIN_LAYERS):
            _trace(network, network.layers, inputs)
        raise
    if foreign := sorted({f"{node.domain}::{node.op_type}" for node in model.graph.node if node.domain}):
        raise refusal(f"its network needs {', '.join(foreign)}, which is no standard ONNX operator", PLAIN_LAYERS)
    rows = (shape[0], metadata["max_detections"]) if shape else ("detections",)
    for output, (name, row) in zip(model.graph.output, ROW_SHAPES.items(), strict=False):
        model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
        output.CopyFrom(onnx.helper.make_tensor_value_info(name, output.type.tensor_type.elem_type, [*rows, *row]))
    if shape:
        with tempfile.TemporaryDirectory() as scratch:  # all that does not depend on the image is worked out
            path = Path(scratch, "folded.onnx")
            open_session(model.SerializeToString(), save_folded=path)
            model.graph.CopyFrom(onnx.load(path).graph)
        if found := NOT_WITH_FIXED_SHAPES & {node.op_type for node in model.graph.node}:
            reason = f"its layers need {min(found)}, which a file of fixed shapes must not have"
            raise refusal(reason, "leave `size` out")
    model.producer_name, model.producer_version = "ciou-plugin", version("ciou-plugin")
    about = {"ciou_format": 2 if shape else 1, **metadata}
    onnx.helper.set_model_props(model, {key: json.dumps(value, ensure_ascii=False) for key, value in about.items()})
    return model.SerializeToString()


def _trace(network: Network, method: Callable, example: Tensor, **keywords: Any) -> onnx.ModelProto:
    network.forward = method  # which is all that torch exports
    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of each check of a shape in the host. Our own check finds those that matter
        torch.onnx.export(network.eval(), (example,), file, opset_version=OPSET, **BY_TRACING, **keywords)
    return onnx.load_from_string(file.getvalue())
