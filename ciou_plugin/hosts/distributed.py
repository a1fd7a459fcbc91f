"""Passing values between the processes of one run."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from ciou_plugin.errors import UserError

T = TypeVar("T")

TIMEOUT = timedelta(hours=6)  # the first process may check or score a large data set while the others wait


def rank() -> int:
    return sys.modules["torch.distributed"].get_rank() if count() > 1 else 0


def count() -> int:
    distributed = sys.modules.get("torch.distributed")
    return distributed.get_world_size() if distributed and distributed.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every process's value, in rank order, for every process."""
    if count() == 1:
        return [value]
    import torch

    values: list[Any] = [None] * count()
    torch.distributed.all_gather_object(values, value)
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
    if error:
        raise error
    return result


def first_then_others(action: Callable[[], T]) -> T:
    """Run `action` in every process, for work that the first leaves in a cache."""
    results: list[T] = []
    on_first(lambda: results.append(action()))
    return results[0] if results else action()
