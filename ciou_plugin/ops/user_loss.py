"""Calling a loss that the user has registered, after trying it on the boxes that training can produce."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.ops.loss_table import KINDS
from ciou_plugin.ops.registry import REGISTERED, LossFunction, find_kind, unknown_loss

_passed: set[tuple[LossFunction, str]] = set()  # functions, with their settings as text
_CONFIG_KEYS = {"type", "kind", "reduction", "loss_weight", "weight"}  # these stand beside a loss's settings
_BOX, _POINT = [10, 10, 30, 50], [20, 30, 20, 30]
_AWKWARD: dict[str, Any] = {
    "three ordinary boxes": ([[12, 8, 34, 45], [5, 20, 25, 60], [11, 13, 28, 52]], [_BOX] * 3),
    "one ordinary box": ([[12, 8, 34, 45]], [_BOX]),
    "a perfect prediction": ([_BOX], [_BOX]),
    "boxes with one centre": ([[15, 15, 25, 45]], [_BOX]),
    "boxes that touch": ([[30, 10, 50, 50]], [_BOX]),
    "boxes that are far apart": ([[900, 700, 920, 730]], [_BOX]),
    "a prediction with no height": ([[12, 20, 28, 20]], [_BOX]),
    "a prediction that is a point": ([_POINT], [_BOX]),
    "an inverted prediction": ([[28, 15, 12, 45]], [_BOX]),
    "two points": ([_POINT], [_POINT]),
    "tiny boxes": ([[0, 0, 2e-4, 1e-4]], [[0, 0, 1e-4, 3e-4]]),
    "a huge prediction": ([[-1e6, -1e6, 1e6, 1e6]], [_BOX]),
}


def bind(kind: str, settings: dict[str, Any]) -> LossFunction:
    """A registered function with its settings."""
    if (key := find_kind(kind)) is None:
        raise unknown_loss(kind, KINDS)
    function, subject = partial(REGISTERED[key], **settings), f"The loss {key.rpartition(':')[2]!r}"
    trial = REGISTERED[key], repr(settings)
    if trial in _passed:
        return function
    if taken := _CONFIG_KEYS & settings.keys():
        raise UserError(f"{subject} cannot have a setting {taken.pop()!r}, which configs use: rename it.")
    signature = inspect.signature(REGISTERED[key])
    with as_user_error(f"{subject} takes {signature}", "correct its settings"):
        signature.bind(None, None, **settings)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        for case, boxes in _AWKWARD.items():
            _try_on(function, f"{subject} fails on {case}, such as {boxes[0][0]} for {boxes[1][0]}", *boxes)
    _passed.add(trial)
    return function


def _try_on(function: LossFunction, subject: str, *boxes: Any) -> None:
    pred, target = (torch.tensor(each, dtype=torch.float32) for each in boxes)
    with as_user_error(subject, "correct it"), torch.autocast("cpu", enabled=False):
        rows = function(pred.requires_grad_().clone(), target)
    if not isinstance(rows, Tensor) or rows.shape != (len(pred),):
        found = f"the shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else f"a {type(rows).__name__}"
        raise UserError(f"{subject} (it returns {found}): return one loss for each row, as shape (N,).")
    if not rows.requires_grad:
        raise UserError(f"{subject} (it has no gradient): compute it from pred, with torch's operations.")
    for part, values in (("value", rows), ("gradient", torch.autograd.grad(rows.sum(), pred)[0])):
        if not values.isfinite().all():
            fix = "add a small number to what it divides by, or takes a root or logarithm of"
            raise UserError(f"{subject} (its {part} is NaN or infinite): {fix}.")


def weighted_rows(function: LossFunction, pred: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """Each row's loss times its weight. The function sees no row of weight 0, no empty batch and no autocast."""
    weight = pred.new_ones(len(pred)) if weight is None else weight if weight.ndim == 1 else weight.mean(1)
    (used,) = weight.nonzero(as_tuple=True)
    with torch.autocast(pred.device.type, enabled=False):
        rows = function(pred[used], target[used]) if len(used) else pred[used, 0]
    return pred.new_zeros(len(pred)).index_put((used,), rows.to(pred.dtype) * weight[used])
