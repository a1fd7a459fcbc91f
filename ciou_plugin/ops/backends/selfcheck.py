"""Trying a Triton kernel on a small scene before it gets real boxes, as the GPU or Triton may be new to us."""

import importlib.util
import io
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ciou_plugin.ops.backends import plain

OLDEST_TRITON = "3.3"  # the first to pass tuples between functions
BOXES = 300  # more than one program of each kernel takes
TOLERANCE = 1e-3  # of the largest value in a result


@cache
def triton_obstacle() -> str:
    """Why this installation has no Triton that we can use. Empty if it has."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    version = importlib.import_module("triton").__version__
    return f"Triton {version} is older than {OLDEST_TRITON}" if TorchVersion(version) < OLDEST_TRITON else ""


def moved(value: Any, device: torch.device | str) -> Any:
    """A tensor, or the tensors in a kernel's arguments or results, on `device`."""
    if type(value) is tuple:
        return tuple(moved(each, device) for each in value)
    return value.detach().to(device) if isinstance(value, Tensor) else value


def check_kernel(kernel: Any, job: str, arguments: tuple[Any, ...], first: bool) -> None:
    """Raise unless the kernel that these `arguments` select agrees with plain torch on the CPU.

    `kernel` is `backends.kernel`. The `first` check on a device starts with the simplest kernel.
    """
    device = arguments[0].device
    # Triton prints all of a program that ptxas refuses.
    with torch.inference_mode(False), torch.enable_grad(), redirect_stdout(io.StringIO()):
        if first:
            kernel("gpu", "probe")(torch.zeros(1, dtype=torch.float32, device=device))
        scene = _scene(job, arguments[2])
        rest = arguments[len(scene) :]
        if job == "loss":  # the call's own mean and scale may be 0, which would hide a fault
            (kind, settings, mean, _, total), grad = rest
            rest = (kind, settings, None if mean is None else 0.4, 0.4, total), grad
        found = moved(kernel("gpu", job)(*moved(scene, device), *rest), "cpu")
        scene[0].requires_grad_(job == "loss")
        right = getattr(plain, job)(*scene, *rest)
        if job == "loss" and found[1] is not None:
            right = right[0], torch.autograd.grad(right[0].sum(), scene[0])[0], *right[2:]
        if job == "nms":  # by index, as rounding may swap two scores that all but tie
            found, right = ([each[result[2].argsort()] for each in result] for result in (found, right))
    for ours, theirs in [(found, right)] if job == "overlap" else zip(found, right, strict=True):
        if theirs is not None:
            limit = TOLERANCE * max(theirs.abs().flatten().tolist(), default=0)
            if ours.shape != theirs.shape or not ((ours - theirs).abs() <= limit).all():
                raise ArithmeticError(f"its {job} kernel disagrees with the CPU")


def _scene(job: str, third: Any) -> tuple[Any, ...]:
    """Clusters of boxes, on the CPU, with labels or weights like a call's `third` argument.

    torch's random state is left alone.
    """
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    corners = (100 * random(BOXES // 10, 2)).repeat(10, 2)
    corners[:, 2:] += 30
    boxes, others = corners + 10 * random(BOXES, 4), corners + 20 * random(BOXES, 4)
    if job == "overlap":
        return boxes, others[:7]
    if job == "nms":
        return boxes, random(BOXES), None if third is None else (3 * random(BOXES)).long()
    return boxes, others, None if third is None else (random(BOXES, *third.shape[1:]) - 0.3).relu()
