"""What is left to fix after a step that overflowed in mixed precision, whose update the optimizer has skipped."""

from __future__ import annotations

from torch import nn


def reset_overflowed_statistics(model: nn.Module) -> None:
    """Batch norm has already averaged the overflow in, and would give NaN at every later test."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            start = float(name.endswith("running_var"))
            buffer.nan_to_num_(start, start, start)
