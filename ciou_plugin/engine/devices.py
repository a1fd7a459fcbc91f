"""Choosing the device for --device, and naming the one that a run is on."""

from __future__ import annotations

import os
import re

from ciou_plugin.errors import UserError
from ciou_plugin.hosts import distributed

VISIBLE = "CUDA_VISIBLE_DEVICES"


def use_device(device: str) -> None:
    """Both hosts take the first GPU that they see, so the others are hidden. Call this before torch is imported."""
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", device)):
        raise UserError(f"--device is {device!r}: give cpu, cuda, or one GPU such as cuda:1.")
    if device == "cpu":
        os.environ[VISIBLE] = ""
        return
    if match[1] is not None:
        index, named = int(match[1]), os.environ.get(VISIBLE)
        os.environ[VISIBLE] = str(index) if named is None else "".join(named.split(",")[index : index + 1])
    if reason := why_no_gpu():
        raise UserError(f"--device is {device}, but {reason}: choose another device, or drop the flag.")


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get(VISIBLE)
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def why_no_gpu() -> str:
    """Empty where there is one."""
    import torch

    if torch.cuda.is_available():
        return ""
    return "torch sees no GPU" if torch.backends.cuda.is_built() else f"torch {torch.__version__} is built without CUDA"


def device_in_words(device: str) -> str:
    import torch

    processes = f", in {distributed.count()} processes" if distributed.count() > 1 else ""
    if device.startswith("cuda"):
        return f"{device} ({torch.cuda.get_device_name(device)}){processes}"
    if device != "cpu":
        return device + processes
    reason = "" if os.environ.get(VISIBLE) == "" else why_no_gpu()
    return f"the CPU{processes}" + (f", as {reason}" if reason else "")
