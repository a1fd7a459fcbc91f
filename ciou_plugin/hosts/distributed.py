"""Passing values between the processes of one run."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from ciou_plugin.errors import UserError

T = TypeVar("T")


def rank() -> int:
    return int(os.environ["RANK"]) if count() > 1 else 0


def count() -> int:
    distributed = sys.modules.get("torch.distributed")
    return distributed.get_world_size() if distributed and distributed.is_initialized() else 1


@functools.cache
def cpu_group() -> Any:
    import torch

    return torch.distributed.new_group(backend="gloo", timeout=timedelta(hours=6))


def gather(value: T) -> list[T]:
    """Every process's value, in rank order, for every process."""
    if count() == 1:
        return [value]
    import torch

    values: list[Any] = [None] * count()
    torch.distributed.all_gather_object(values, value, group=cpu_group())
    return values


def on_first(action: Callable[[], T]) -> T:
    """Run `action` in the first process alone. All get its result, or stop with its error."""
    result: Any = None
    error: Exception | None = None
    if rank() == 0:
        try:
            result = action()
        except (UserError, OSError) as caught:
            error = caught
    result, error = gather((result, error))[0]
    if error is not None:
        raise error
    return result
