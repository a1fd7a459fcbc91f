"""Losses that users write as one function: registering, importing and finding them. Imports no torch."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.ops.loss_table import LOSSES

LossFunction = Callable[..., Any]

REGISTERED: dict[str, LossFunction] = {}
"""By kind. That is SOURCE:NAME, with the file or module that registers it, or NAME in a script or notebook."""

_TAKEN_NAMES = {*LOSSES, "original", "smooth_l1"}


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
    frames = traceback.walk_stack(sys._getframe())
    module = next((frame.f_globals for frame, _ in frames if frame.f_code.co_name == "<module>"), {})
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
