"""Which code serves a tensor: Numba on the CPU, Triton on a GPU, and plain torch wherever a kernel cannot."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.torch_version import TorchVersion

OLDEST_TRITON = "3.3"  # the first to pass tuples between functions
_PLAIN = (Tensor, torch.nn.Parameter)

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is safe to read its memory: no tracer, transform or subclass is following the operations."""
    return not (
        is_compiling()
        or type(tensor) not in _PLAIN
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or not torch._C._has_storage(tensor)
    )


def choose(job: str, boxes: Tensor, second: Tensor, third: Tensor | None = None) -> Callable[..., Any] | None:
    """The "loss", "overlap" or "nms" kernel for float32 or float64 `boxes` and the other inputs, or None for plain torch."""
    if not is_ordinary(boxes) or type(second) not in _PLAIN or (third is not None and type(third) not in _PLAIN):
        return None
    if boxes.is_cpu:
        return kernel("cpu", job)
    if not boxes.is_cuda:
        return None
    if boxes.dtype is torch.float32 and has_triton(boxes.get_device()):
        return kernel("gpu", job)
    return nms_by_way_of_cpu if job == "nms" else None


@cache
def kernel(package: str, job: str) -> Callable[..., Any]:
    """Imported on first use, so that training on a GPU never loads Numba."""
    return getattr(importlib.import_module(f"ciou_plugin.ops.{package}.{job}"), job)


@cache
def has_triton(device: int) -> bool:
    if importlib.util.find_spec("triton") is None or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return TorchVersion(importlib.import_module("triton").__version__) >= OLDEST_TRITON


def nms_by_way_of_cpu(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: Any) -> tuple[Tensor, ...] | None:
    """Three copies each way, where plain torch would launch hundreds of kernels and wait for many of them."""
    found = kernel("cpu", "nms")(boxes.cpu(), scores.cpu(), None if labels is None else labels.cpu(), options)
    return found and tuple(each.to(boxes.device) for each in found)
