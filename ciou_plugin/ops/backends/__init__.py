"""Which code serves a tensor: Numba on the CPU, Triton on a GPU, and plain torch wherever a kernel cannot."""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.torch_version import TorchVersion

OLDEST_TRITON = "3.3"  # the first to pass tuples between functions
ROWS_WORTH_COPYING = 32_768  # of a loss, on a GPU with no Triton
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
    """The "loss", "overlap" or "nms" kernel for these inputs, or None for plain torch. `boxes` are float32 or 64."""
    if not is_ordinary(boxes) or type(second) not in _PLAIN or (third is not None and type(third) not in _PLAIN):
        return None
    if boxes.is_cpu:
        return kernel("cpu", job)
    if not boxes.is_cuda:
        return None
    if boxes.dtype is torch.float32 and has_triton(boxes.get_device()):
        return kernel("gpu", job)
    few = job == "loss" and boxes.shape[0] <= ROWS_WORTH_COPYING and not torch.cuda.is_current_stream_capturing()
    return partial(by_way_of_cpu, job) if few or job == "nms" else None


@cache
def kernel(package: str, job: str) -> Callable[..., Any]:
    """Imported on first use, so that a process loads only the compiler that it needs."""
    return getattr(importlib.import_module(f"{__name__}.{package}.{job}"), job)


@cache
def has_triton(device: int) -> bool:
    if importlib.util.find_spec("triton") is None or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    triton = importlib.import_module("triton")
    if TorchVersion(triton.__version__) < OLDEST_TRITON:
        return False
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it builds its driver with a C compiler, which many images lack
        warnings.warn(f"Triton cannot start ({error}), so the box losses and the NMS take a slower path.", stacklevel=1)
        return False
    return True


def by_way_of_cpu(job: str, *arguments: Any) -> tuple[Tensor | None, ...] | None:
    """A few copies and one short kernel, where plain torch would launch hundreds of kernels."""
    found = kernel("cpu", job)(*(each.cpu() if isinstance(each, Tensor) else each for each in arguments))
    return found and tuple(None if each is None else each.to(arguments[0].device) for each in found)
