"""Handing the geometry to a compiler, so that it is written once."""

from types import FunctionType, ModuleType
from typing import Any

from ciou_plugin.ops.geometry import loss, penalties, suppression, terms


def bind(jit: Any = lambda function: function, constant: Any = lambda number: number, **primitives: Any) -> Any:
    """A copy of the geometry as one module, in which a back end's `primitives` replace torch's.

    Each function goes through `jit`, and each number in capitals through `constant`.
    """
    bound = ModuleType(terms.__name__)
    namespace = vars(bound)
    for name, value in (vars(terms) | vars(penalties) | vars(loss) | vars(suppression)).items():
        if isinstance(value, FunctionType):
            value = jit(FunctionType(value.__code__, namespace))
        namespace.setdefault(name, constant(value) if name.isupper() else value)  # it keeps its own __name__
    namespace.update(primitives)
    return bound


def formula(geometry: Any, kind: str) -> dict[str, Any]:
    """The two functions that make a kind, from the bound `geometry`."""
    return {name: getattr(geometry, f"{kind}_{name}") for name in ("penalty", "penalty_grad")}
