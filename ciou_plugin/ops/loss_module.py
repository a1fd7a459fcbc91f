"""The box losses as a module, which is what WIoU's running mean needs: a place in checkpoints, and in each step."""

import itertools
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ciou_plugin.ops import backends
from ciou_plugin.ops.checks import check_choice
from ciou_plugin.ops.loss_table import KINDS, RUNNING_MEAN, SETTINGS, has_running_mean, in_brackets, parse_loss
from ciou_plugin.ops.losses import REDUCTIONS, checked_settings, evaluate

# Processes pair their running means by the order in which they built them. Each always sends this many, so
# that they never disagree on a message's size, even if one still holds a model that another has freed.
SLOTS = 256
_serials = itertools.count()
_in_slot: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_after_each_step = cache(register_optimizer_step_post_hook)  # the cache registers a hook only once


class BoxLoss(nn.Module):
    """The loss of any `kind`, with that kind's `settings`. It is called as `loss(pred, target, weight=None)`.

    WIoU's version 3 keeps its running mean of S here. It starts at 1. Each backward pass moves it once, by
    `momentum`, towards the mean S of all the boxes that the module has seen in training mode since the last.
    It is saved in checkpoints, and one without it loads too.
    Under `torch.distributed`, the processes average it after each step of their optimizer.
    """

    def __init__(self, kind: str = "ciou", reduction: str = "none", **settings: Any) -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        named = parse_loss(kind)
        kind, settings = named.kind, {**named.settings, **settings}
        self._settings = checked_settings(kind, settings)
        self.kind, self.reduction = kind, reduction
        defaults = SETTINGS if kind in KINDS else {}
        self.changed = {name: value for name, value in settings.items() if (name, value) not in defaults.items()}
        self._seen: list[tuple[Any, Any]] = []  # each call's sum of S and number of boxes
        self._slot: Any = None
        if has_running_mean(kind, self._settings):
            self.register_buffer(RUNNING_MEAN, torch.ones(()))
            self._slot = next(_serials) % SLOTS
            self._take_slot()

    def forward(self, pred: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return self.scaled(pred, target, weight, self.reduction, 1.0)

    def scaled(self, pred: Tensor, target: Tensor, weight: Tensor | None, reduction: str, scale: float) -> Tensor:
        """The loss with another reduction, times `scale`."""
        if self._slot is None:
            return evaluate(self.kind, self._settings, pred, target, weight, reduction, scale)[0]
        running = getattr(self, RUNNING_MEAN)
        mean = running.item() if running.is_cpu and backends.is_ordinary(running) else running.clone()
        value, sum_of_s, counted = evaluate(self.kind, self._settings, pred, target, weight, reduction, scale, mean)
        if self.training and value.requires_grad:
            self._seen.append((sum_of_s, counted))
            value.register_hook(self._move_mean)
            if not backends.is_compiling() and _in_slot.get(self._slot) is not self:
                self._take_slot()  # of a model and its copies, the one that is being trained
        return value

    def _move_mean(self, unused_gradient: Tensor) -> None:
        """A head may call the loss once for each feature level. The first of their hooks moves the mean for all."""
        if self._seen:
            mean = getattr(self, RUNNING_MEAN)
            sum_of_s, counted = map(sum, zip(*self._seen, strict=True))
            mean += self._settings.momentum * (sum_of_s - counted * mean) / (counted + (counted == 0))
            self._seen.clear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A process that was sent the model, and did not build it, must join the averaging from the first step."""
        super().__setstate__(state)
        if self._slot is not None and self._slot not in _in_slot:
            self._take_slot()

    def _take_slot(self) -> None:
        _in_slot[self._slot] = self
        _after_each_step(_average_over_processes)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any) -> None:
        """Weights pass between models with and without a running mean. torch hands this method a copy to change."""
        if self._slot is None:
            state_dict.pop(prefix + RUNNING_MEAN, None)
        else:
            state_dict.setdefault(prefix + RUNNING_MEAN, torch.ones(()))
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)

    def extra_repr(self) -> str:
        return f"{in_brackets(self.kind, self.changed)}, reduction={self.reduction!r}"


@cache
def _message(device: torch.device) -> Tensor:
    """Kept for good. In torch 2.1, `destroy_process_group` can deadlock with a gloo thread that frees a tensor."""
    return torch.zeros((SLOTS, 2), dtype=torch.float32, device=device)


def _average_over_processes(optimizer: torch.optim.Optimizer, *unused: Any) -> None:
    """All processes come here equally often. They do not call a loss equally often: heads skip it with no positive."""
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return
    means = {slot: getattr(loss, RUNNING_MEAN) for slot, loss in _in_slot.items()}
    device = next(parameter.device for group in optimizer.param_groups for parameter in group["params"])
    sums = _message(device).zero_()
    for slot, mean in means.items():
        sums[slot, 0], sums[slot, 1] = mean, 1
    distributed.all_reduce(sums)
    for slot, mean in means.items():
        mean.copy_(sums[slot, 0] / sums[slot, 1])
