"""Choosing the device of a run, and naming it."""

import os
import re

from ciou_plugin.errors import UserError
from ciou_plugin.hosts import distributed


def check_device(device: object) -> str | None:
    """A `torch.device` serves too. None leaves the choice to the config, which takes a GPU if there is one."""
    if device is None:
        return None
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(device))):
        raise UserError(f"`device` is {device!r}: give cpu, cuda, or one GPU such as cuda:1.")
    if match[0] != "cpu" and (reason := why_no_gpu(int(match[1] or 0) + 1)):
        raise UserError(f"`device` is {device}, but {reason}: choose another, or leave it out.")
    return match[0]


def visible_gpus(device: str | None) -> list[str]:
    """Those that this device stands for, as a new process's CUDA_VISIBLE_DEVICES would name them."""
    import torch

    count, named = 0 if device == "cpu" else torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = named.split(",")[:count] if named else [str(index) for index in range(count)]
    return [gpus[int(device[5:])]] if device and ":" in device else gpus


def why_no_gpu(wanted: int = 1) -> str:
    """Empty where there are that many."""
    import torch

    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return "" if count >= wanted else f"torch sees only {count} GPUs" if count else "torch sees no GPU"


def device_in_words(device: str) -> str:
    import torch

    processes = f", in {distributed.count()} processes" if distributed.count() > 1 else ""
    if device.startswith("cuda"):
        return f"{device} ({torch.cuda.get_device_name(device)}){processes}"
    if device != "cpu":
        return device + processes
    return f"the CPU{processes}" + (f", as {reason}" if (reason := why_no_gpu()) else "")
