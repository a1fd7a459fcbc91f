"""Checking the tensors and settings that users pass, and choosing the precision to work in."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ciou_plugin.errors import UserError
from ciou_plugin.ops.backends import is_compiling


def remembered(check: Callable[..., Any]) -> Callable[[dict[str, Any]], Any]:
    """`check(**settings)` with a cache, as checking takes longer than a small loss or NMS."""
    cached = lru_cache(typed=True)(check)

    def call(settings: dict[str, Any]) -> Any:
        try:
            return (check if is_compiling() else cached)(**settings)
        except TypeError:  # a list cannot be a key of the cache
            return check(**settings)

    return call


def as_tensor(value: Any) -> Any:
    """A NumPy array of real numbers as a tensor, and anything else as it is."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return value
    dtype = np.int64 if value.dtype.kind == "u" else value.dtype.newbyteorder("=")  # torch lacks the others
    return torch.from_numpy(np.array(value, dtype, order="C"))


def check_tensor(name: str, value: Any, beside: Tensor | None = None) -> None:
    """`value` must be a dense tensor of real numbers, on the device of `beside`."""
    if not isinstance(value, Tensor):
        raise UserError(f"{name} is a {type(value).__name__}, but must be a tensor: use torch.as_tensor({name}).")
    if value.dtype.is_complex or value.layout is not torch.strided:
        raise UserError(f"{name} is sparse or complex, but must be a dense tensor of real numbers.")
    if beside is not None and not (value.is_cpu and beside.is_cpu) and value.device != beside.device:
        raise UserError(f"{name} is on {value.device} and the other boxes on {beside.device}: move them to one device.")


def check_box_list(name: str, boxes: Any, beside: Tensor | None = None) -> None:
    check_tensor(name, boxes, beside)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise UserError(f"{name} has shape {tuple(boxes.shape)}, but must be (N, 4): x1, y1, x2, y2 for each box.")


def working_dtype(first: Tensor, second: Tensor) -> torch.dtype:
    """At least float32: the area of a 256 px box is already infinite in float16."""
    return torch.float64 if first.dtype is torch.float64 or second.dtype is torch.float64 else torch.float32


def packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous and of `dtype`, as the kernels read it."""
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()
