"""Trying a Triton kernel on a small scene before it gets real boxes, as the GPU or Triton may be new to us."""

from __future__ import annotations

import importlib
import importlib.util
import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

OLDEST_TRITON = "3.3"  # the first to pass tuples between functions
OLDEST_GPU = (8, 0)
BOXES = 300  # more than one program of each kernel takes
TOLERANCE = 1e-3  # of the largest value in a result
_SCENE_TENSORS = {"loss": 3, "overlap": 2, "nms": 3}  # how many of a job's first arguments hold the scene


@cache
def triton_obstacle() -> str:
    """Why this installation has no Triton that we can use. Empty if it has."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    version = importlib.import_module("triton").__version__
    return f"Triton {version} is older than {OLDEST_TRITON}" if TorchVersion(version) < OLDEST_TRITON else ""


class TritonGuard:
    """Triton on one device. Its first failure there ends its use, with one warning."""

    def __init__(self, device: torch.device, kernel: Callable[[str, str], Callable[..., Any]]) -> None:
        self.device, self._kernel = device, kernel
        self._passed: set[tuple[Any, ...]] = set()
        self.usable = device.type != "cuda" or torch.cuda.get_device_capability(device) >= OLDEST_GPU
        try:
            self.usable = self.usable and not triton_obstacle()
        except Exception as error:  # a Triton that was built for another system fails on import
            self._give_up(error)

    def run(self, job: str, arguments: tuple[Any, ...], slower: Callable[[], Any]) -> Any:
        """The kernel's result, or that of `slower`. Each variant of a kernel is a program of its own to check."""
        variant = (job, *map(_variant_of, arguments))
        unchecked = variant not in self._passed
        if unchecked and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return slower()  # the check waits for the device, which a CUDA graph cannot record
        try:
            if unchecked:
                self._check(job, arguments)
                self._passed.add(variant)
            return self._kernel("gpu", job)(*arguments)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # from Triton, its C compiler, ptxas or the driver
            self._give_up(error)
        return slower()

    def _give_up(self, error: Exception) -> None:
        self.usable = False
        lines = [line for line in str(error).splitlines() if line.strip()]
        cause = next((line for line in lines if "fatal" in line), lines[-1] if lines else "").strip()[:200]
        warnings.warn(
            f"Triton fails on {self.device} ({type(error).__name__}: {cause}), so the box losses and the NMS take a "
            "slower path there, with the same results. CIOU_BACKEND=triton shows the whole error.",
            stacklevel=1,
        )

    def _check(self, job: str, arguments: tuple[Any, ...]) -> None:
        """Against plain torch on the CPU, which needs no compiler."""
        count = _SCENE_TENSORS[job]
        # Triton prints all of a program that ptxas refuses.
        with torch.inference_mode(False), torch.enable_grad(), redirect_stdout(io.StringIO()):
            if not self._passed:
                self._kernel("gpu", "probe")(torch.zeros(1, dtype=torch.float32, device=self.device))
            rest = [0.4 if isinstance(each, Tensor | float) else each for each in arguments[count:]]  # mean and scale
            inputs = [*_scene(job, arguments[:count]), *rest]
            found = self._kernel("gpu", job)(*_on(self.device, inputs))
            inputs = _on("cpu", inputs)
            inputs[0].requires_grad_(job == "loss")
            right = self._kernel("plain", job)(*inputs)
            if job == "loss" and found[1] is not None:
                right = right[0], torch.autograd.grad(right[0].sum(), inputs[0])[0], *right[2:]
            if job == "nms":  # by index, as rounding may swap two scores that all but tie
                found, right = ([each[result[2].argsort()] for each in result] for result in (found, right))
        for ours, theirs in [(found, right)] if job == "overlap" else zip(found, right, strict=True):
            if theirs is not None and not _agree(ours.cpu(), theirs.detach()):
                raise ArithmeticError(f"its {job} kernel disagrees with the CPU")


def _variant_of(argument: Any) -> Any:
    """What can select another program. A number cannot, and a loss's scale changes with every step."""
    if isinstance(argument, Tensor):
        return argument.ndim
    if isinstance(argument, tuple):
        return tuple(map(_variant_of, argument))
    return float if isinstance(argument, float) else argument


def _on(device: torch.device | str, arguments: list[Any]) -> list[Any]:
    return [each.to(device) if isinstance(each, Tensor) else each for each in arguments]


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or not ours.numel():
        return ours.shape == theirs.shape
    return bool((ours - theirs).abs().max() <= TOLERANCE * theirs.abs().max())


def _scene(job: str, like: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """Clusters of boxes, on the CPU, in the form of a call's own tensors. torch's random state is left alone."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    corners = (100 * random(BOXES // 10, 2)).repeat(10, 2)
    corners[:, 2:] += 30
    boxes, others = corners + 10 * random(BOXES, 4), corners + 20 * random(BOXES, 4)
    if job == "overlap":
        return [boxes, others[:7]]
    if job == "nms":
        return [boxes, random(BOXES), None if like[2] is None else (3 * random(BOXES)).long()]
    return [boxes, others, None if like[2] is None else (random(BOXES, *like[2].shape[1:]) - 0.3).relu()]
