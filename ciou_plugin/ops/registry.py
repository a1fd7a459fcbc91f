"""Losses that users write as one function: registering them, finding them, and calling them safely."""

from __future__ import annotations

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.ops.loss_table import KINDS, LOSSES

LossFunction = Callable[..., Tensor]

REGISTERED: dict[str, LossFunction] = {}
"""By kind. That is SOURCE:NAME, with the file or module that registers it, or NAME in a script or notebook."""

_passed: set[tuple[LossFunction, str]] = set()  # functions, with their settings as text
_TAKEN_NAMES = {*LOSSES, "original", "smooth_l1"}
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


def register_loss(name: str) -> Callable[[LossFunction], LossFunction]:
    """Make a function a box loss of both hosts, which `name` then stands for wherever a loss is named.

    The function takes predictions and their targets, as two (N, 4) float tensors of x1, y1, x2, y2, and
    returns the N losses. Its keywords are its settings, as in "corners(scale=2)".

    Example:
        @register_loss("corners")
        def corners(pred, target, *, scale=1.0):
            return scale * (pred - target).abs().mean(dim=1)
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)) or name.lower() in _TAKEN_NAMES:
        raise UserError(f'A loss cannot be called {name!r}: give a new name, as in @register_loss("mine").')
    # The innermost module that is running is the one whose import registers the loss again in another process.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    module = next((frame.f_globals for frame in frames if frame.f_code.co_name == "<module>"), {})
    if module.get("__name__") == "__main__" or not module.get("__spec__"):
        kind = name
    else:
        kind = f"{module['__name__'] if module['__package__'] else Path(module['__file__']).resolve()}:{name}"

    def register(function: LossFunction) -> LossFunction:
        REGISTERED[kind] = function
        return function

    return register


def import_code(source: str) -> str:
    """Import a user's Python file or module, once. A file finds the modules that lie beside it.

    Returns the module's name, or the file's absolute path.
    """
    path, is_file = Path(source).expanduser().resolve(), source.endswith(".py")
    if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    with as_user_error(f"{source} cannot be imported", "correct it, or name another file or module"):
        usual = path.stem.isidentifier() and is_file and importlib.util.find_spec(path.stem)
        if not is_file or (usual and usual.origin and Path(usual.origin).resolve() == path):
            importlib.import_module(path.stem if is_file else source)
        elif (name := re.sub(r"\W", "_", str(path))) not in sys.modules:  # another module has its own name
            spec: Any = importlib.util.spec_from_file_location(name, path)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
    return str(path) if is_file else source


def find_kind(kind: str) -> str | None:
    """The key in `REGISTERED` of NAME or SOURCE:NAME. A file that has moved gives way to one that is imported."""
    if kind in REGISTERED:
        return kind
    source, _, name = kind.rpartition(":")
    if source and (not source.endswith(".py") or Path(source).expanduser().exists()):
        source = import_code(source)
    found = [key for key in REGISTERED if key.rpartition(":")[2] == name]
    found = [key for key in found if key == f"{source}:{name}"] or found
    if len(found) > 1:
        raise UserError(f"Several losses are called {name!r}: write {' or '.join(found)}.")
    return found[0] if found else None


def unknown_loss(name: str, built_in: Iterable[str]) -> UserError:
    choices = ", ".join([*built_in, *(each.rpartition(":")[2] for each in REGISTERED)])
    return UserError(f"No loss is called {name!r}: choose from {choices}, or name its file in `imports`.")


def bind(kind: str, settings: dict[str, Any]) -> LossFunction:
    """A registered function with its settings, once it has passed the boxes that training can produce."""
    if (key := find_kind(kind)) is None:
        raise unknown_loss(kind, KINDS)
    function, subject = partial(REGISTERED[key], **settings), f"The loss {key.rpartition(':')[2]!r}"
    if (REGISTERED[key], repr(settings)) in _passed:
        return function
    if taken := _CONFIG_KEYS & settings.keys():
        raise UserError(f"{subject} cannot have a setting {taken.pop()!r}, which configs use: rename it.")
    signature = inspect.signature(REGISTERED[key])
    with as_user_error(f"{subject} takes {signature}", "correct its settings"):
        signature.bind(None, None, **settings)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        for case, boxes in _AWKWARD.items():
            _try_on(function, f"{subject} fails on {case}, such as {boxes[0][0]} for {boxes[1][0]}", *boxes)
    _passed.add((REGISTERED[key], repr(settings)))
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
