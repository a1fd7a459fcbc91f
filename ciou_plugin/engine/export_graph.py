"""Tracing a detector into the contents of an ONNX file."""

from __future__ import annotations

import inspect
import io
import json
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch

from ciou_plugin.engine.onnx_detector import FORMAT, FORMAT_KEY, INPUT, OUTPUTS, require
from ciou_plugin.errors import as_user_error
from ciou_plugin.hosts.export import refusal

OPSET = 17
BY_TRACING: dict[str, Any] = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
PLAIN_LAYERS = "train a model whose layers ONNX has operators for"
MAX_WEIGHT_BYTES = 2_000_000_000  # ONNX holds 2 GiB in one file
EXAMPLE_SIZE = (90, 310)  # unlike that of any image in the check, so that a size which the trace froze shows there


def to_onnx(module: Any, metadata: Mapping[str, Any]) -> bytes:
    """`module` is what a host's `traceable` returns. Each value of `metadata` is stored as JSON."""
    onnx = require("onnx")
    model = onnx.load_from_string(_trace(module))
    if foreign := sorted({f"{node.domain}::{node.op_type}" for node in model.graph.node if node.domain}):
        raise refusal(f"its network needs {', '.join(foreign)}, which is no standard ONNX operator", PLAIN_LAYERS)
    shapes = (("detections", 4), ("detections",), ("detections",), ("detections", "height", "width"))
    for output, shape in zip(model.graph.output, shapes, strict=False):
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, shape))
    model.producer_name, model.producer_version = "ciou-plugin", version("ciou-plugin")
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}
    onnx.helper.set_model_props(model, {FORMAT_KEY: FORMAT, **texts})
    return model.SerializeToString()


def _trace(module: Any) -> bytes:
    if sum(each.numel() * each.element_size() for each in module.state_dict().values()) > MAX_WEIGHT_BYTES:
        raise refusal("its weights are more than the 2 GB that one ONNX file holds", "export a smaller model")
    noise = torch.Generator().manual_seed(0)
    example = torch.randint(256, (*EXAMPLE_SIZE, 3), generator=noise, dtype=torch.uint8)
    file = io.BytesIO()
    with as_user_error("torch cannot export this network", PLAIN_LAYERS), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of each check of a shape in the host. Our own check finds those that matter
        torch.onnx.export(
            module,
            (example,),
            file,  # type: ignore[arg-type, unused-ignore]
            input_names=[INPUT],
            output_names=list(OUTPUTS[: 3 + module.has_masks]),
            dynamic_axes={INPUT: {0: "height", 1: "width"}},
            opset_version=OPSET,
            **BY_TRACING,
        )
    return file.getvalue()
