"""Which code serves a tensor: Numba on the CPU, Triton on a GPU, and plain torch wherever a kernel cannot."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ciou_plugin.errors import UserError
from ciou_plugin.ops.backends.selfcheck import TritonGuard, triton_obstacle
from ciou_plugin.ops.checks import check_choice

BACKENDS = ("auto", "numba", "triton", "torch")  # for CIOU_BACKEND
ROWS_WORTH_COPYING = 32_768  # of a loss, on a GPU with no Triton
_PLAIN = (Tensor, torch.nn.Parameter)


def _cannot_tell() -> bool:
    return True


# Public since torch 2.3.
is_compiling: Callable[[], bool] = getattr(
    torch.compiler, "is_compiling", getattr(torch._utils, "is_compiling", lambda: False)
)
# torch has no public test for these. Where one is missing, plain torch runs.
_in_transform = getattr(torch._C, "_are_functorch_transforms_active", _cannot_tell)
_in_dispatch_mode = getattr(torch._C, "_len_torch_dispatch_stack", _cannot_tell)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is safe to read its memory: no tracer, transform or subclass is following the operations."""
    if is_compiling() or type(tensor) not in _PLAIN or torch.jit.is_tracing() or _in_transform() or _in_dispatch_mode():
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # it has no memory of its own, as in a batch of backward passes
        return False
    return True


def has_tangent(first: Tensor, second: Tensor, third: Tensor | None = None) -> bool:
    """Whether forward-mode differentiation follows any of them."""
    if unpack_dual(first).tangent is not None or unpack_dual(second).tangent is not None:
        return True
    return third is not None and unpack_dual(third).tangent is not None


def choose(job: str, boxes: Tensor, second: Tensor, third: Tensor | None = None) -> Callable[..., Any] | None:
    """The "loss", "overlap" or "nms" kernel for these inputs, or None for plain torch. `boxes` are float32 or 64."""
    if not is_ordinary(boxes) or type(second) not in _PLAIN or (third is not None and type(third) not in _PLAIN):
        return None
    if wanted() != "auto":
        return _forced(job, boxes)
    if boxes.is_cpu:
        return cpu_kernel(job)
    return _on_gpu(guard(boxes.device), job, boxes) if boxes.is_cuda else None


@cache
def wanted() -> str:
    name = os.environ.get("CIOU_BACKEND", "").strip().lower() or "auto"
    check_choice("CIOU_BACKEND", name, BACKENDS)
    return name


@cache
def kernel(package: str, job: str) -> Callable[..., Any]:
    """Imported on first use, so that a process loads only the compiler that it needs."""
    return getattr(importlib.import_module(f"{__name__}.{package}.{job}"), job)


@cache
def cpu_kernel(job: str) -> Callable[..., Any] | None:
    """None under NUMBA_DISABLE_JIT, as the kernels do not exist as Python."""
    return None if importlib.import_module("numba").config.DISABLE_JIT else kernel("cpu", job)


@cache
def guard(device: torch.device) -> TritonGuard:
    return TritonGuard(device, kernel)


def by_way_of_cpu(job: str, *arguments: Any) -> Any:
    """A few copies and one short kernel, where plain torch would launch hundreds of kernels."""
    found = kernel("cpu", job)(*(each.detach().cpu() if isinstance(each, Tensor) else each for each in arguments))
    device = arguments[0].device
    if isinstance(found, Tensor):
        return found.to(device)
    return found and tuple(each.to(device) if isinstance(each, Tensor) else each for each in found)


def _on_gpu(triton: TritonGuard, job: str, boxes: Tensor) -> Callable[..., Any] | None:
    if triton.usable and boxes.dtype is torch.float32:
        return partial(_by_triton, triton, job)
    return _without_triton(job, boxes)


def _by_triton(triton: TritonGuard, job: str, *arguments: Any) -> Any:
    return triton.run(job, arguments, lambda: (_without_triton(job, arguments[0]) or kernel("plain", job))(*arguments))


def _without_triton(job: str, boxes: Tensor) -> Callable[..., Any] | None:
    capturing = boxes.is_cuda and torch.cuda.is_current_stream_capturing()
    few = job == "loss" and boxes.shape[0] <= ROWS_WORTH_COPYING and not capturing
    return partial(by_way_of_cpu, job) if (few or job == "nms") and cpu_kernel(job) else None


def _forced(job: str, boxes: Tensor) -> Callable[..., Any] | None:
    """The back end that CIOU_BACKEND names, with no check and nothing to fall back on."""
    if wanted() == "torch":
        return None
    if wanted() == "numba":
        if cpu_kernel(job) is None:
            raise UserError("CIOU_BACKEND=numba needs Numba's compiler: unset NUMBA_DISABLE_JIT or CIOU_BACKEND.")
        return cpu_kernel(job) if boxes.is_cpu else partial(by_way_of_cpu, job)
    if obstacle := triton_obstacle():
        raise UserError(f"CIOU_BACKEND is triton, but {obstacle}: unset CIOU_BACKEND.")
    if boxes.dtype is not torch.float32 or not (boxes.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        raise UserError(
            f"CIOU_BACKEND=triton serves float32 on a GPU, not {boxes.dtype} on {boxes.device}: unset CIOU_BACKEND."
        )
    return kernel("gpu", job)
