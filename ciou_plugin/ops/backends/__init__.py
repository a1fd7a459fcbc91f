"""Which code serves a tensor: Numba on the CPU, Triton on a GPU, and plain torch wherever a kernel cannot."""

import importlib
import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ciou_plugin.errors import UserError
from ciou_plugin.ops.backends import plain
from ciou_plugin.ops.backends.selfcheck import check_kernel, moved, triton_obstacle
from ciou_plugin.ops.checks import check_choice

BACKENDS = ("auto", "numba", "triton", "torch")  # for CIOU_BACKEND
OLDEST_GPU = (8, 0)  # for Triton
ROWS_WORTH_COPYING = 32_768  # of a loss, on a GPU with no Triton
_PLAIN = (Tensor, torch.nn.Parameter, type(None))

is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # public from 2.3
# torch has no public test for these. Where one is missing, plain torch runs.
_in_transform = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_in_dispatch_mode = getattr(torch._C, "_len_torch_dispatch_stack", lambda: True)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is safe to read its memory: no tracer, transform, subclass or forward mode follows the operations."""
    if is_compiling() or type(tensor) not in _PLAIN or torch.jit.is_tracing() or _in_transform() or _in_dispatch_mode():
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # it has no memory of its own, as in a batch of backward passes
        return False
    return getattr(forward_ad, "_current_level", 0) < 0


def choose(job: str, boxes: Tensor, second: Tensor, third: Tensor | None = None) -> Callable[..., Any]:
    """The "loss", "overlap" or "nms" function for these inputs. `boxes` are float32 or float64."""
    if is_ordinary(boxes) and type(second) in _PLAIN and type(third) in _PLAIN:
        if wanted() != "auto":
            return _forced(job, boxes)
        if boxes.is_cpu and _numba_compiles():
            return kernel("cpu", job)
        if boxes.is_cuda:
            return partial(gpu_for(boxes.device).run, job)
    return getattr(plain, job)


@cache
def wanted() -> str:
    name = os.environ.get("CIOU_BACKEND", "").strip().lower() or "auto"
    return check_choice("CIOU_BACKEND", name, BACKENDS)


def _forced(job: str, boxes: Tensor) -> Callable[..., Any]:
    """The back end that CIOU_BACKEND names, with no check and nothing to fall back on."""
    if wanted() == "torch":
        return getattr(plain, job)
    if wanted() == "numba":
        if not _numba_compiles():
            raise UserError("CIOU_BACKEND=numba needs Numba's compiler: unset NUMBA_DISABLE_JIT or CIOU_BACKEND.")
        return kernel("cpu", job) if boxes.is_cpu else partial(by_way_of_cpu, job)
    if obstacle := triton_obstacle():
        raise UserError(f"CIOU_BACKEND is triton, but {obstacle}: unset CIOU_BACKEND.")
    if boxes.dtype is not torch.float32 or not (boxes.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        raise UserError(
            f"CIOU_BACKEND=triton serves float32 on a GPU, not {boxes.dtype} on {boxes.device}: unset CIOU_BACKEND."
        )
    return kernel("gpu", job)


@cache
def kernel(package: str, job: str) -> Callable[..., Any]:
    """Imported on first use, so that a process loads only the compiler that it needs."""
    module = "nms" if job == "nms" else "loss"
    return getattr(importlib.import_module(f"{__name__}.{package}.{module}"), job)


@cache
def _numba_compiles() -> bool:
    """False under NUMBA_DISABLE_JIT. The CPU's kernels do not exist as Python."""
    return not importlib.import_module("numba").config.DISABLE_JIT


def by_way_of_cpu(job: str, *arguments: Any) -> Any:
    """A few copies and one short kernel, where plain torch would launch hundreds of kernels."""
    return moved(kernel("cpu", job)(*moved(arguments, "cpu")), arguments[0].device)


class Gpu:
    """One device. Triton serves it until its first failure there, which gives one warning."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._passed: set[tuple[Any, ...]] = set()
        self.has_triton = device.type != "cuda" or torch.cuda.get_device_capability(device) >= OLDEST_GPU
        try:
            self.has_triton = self.has_triton and not triton_obstacle()
        except Exception as error:  # a Triton that was built for another system fails on import
            self._give_up(error)

    def run(self, job: str, *arguments: Any) -> Any:
        """By Triton if possible, else by way of the CPU where that pays, else in plain torch."""
        boxes = arguments[0]
        if self.has_triton and boxes.dtype is torch.float32:
            variant = (job, *map(_variant_of, arguments))  # each is a program, checked on its first use
            try:
                if variant not in self._passed and not self._is_capturing():
                    check_kernel(kernel, job, arguments, first=not self._passed)
                    self._passed.add(variant)
                if variant in self._passed:
                    return kernel("gpu", job)(*arguments)
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:  # from Triton, its C compiler, ptxas or the driver
                self._give_up(error)
        few = job == "loss" and boxes.shape[0] <= ROWS_WORTH_COPYING and not self._is_capturing()
        if (few or job == "nms") and _numba_compiles():
            return by_way_of_cpu(job, *arguments)
        return getattr(plain, job)(*arguments)

    def _is_capturing(self) -> bool:
        """Whether a CUDA graph is being recorded, in which nothing may wait for the device."""
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _give_up(self, error: Exception) -> None:
        self.has_triton = False
        lines = str(error).strip().splitlines() or [""]
        cause = next((line for line in lines if "fatal" in line), lines[-1]).strip()[:200]
        warnings.warn(
            f"Triton fails on {self.device} ({type(error).__name__}: {cause}), so the box losses and the NMS take a "
            "slower path there, with the same results. CIOU_BACKEND=triton shows the whole error.",
            stacklevel=1,
        )


gpu_for = cache(Gpu)


def _variant_of(argument: Any) -> Any:
    """What can select another program. A number cannot, and a loss's scale changes with every step."""
    if isinstance(argument, Tensor):
        return argument.ndim
    if isinstance(argument, tuple):
        return tuple(map(_variant_of, argument))
    return float if isinstance(argument, float) else argument
