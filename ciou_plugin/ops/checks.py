"""Checking single settings. Imports no torch."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

from ciou_plugin.errors import UserError


def check_choice(name: str, value: Any, choices: Collection[str | None]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        *others, last = map(repr, choices)
        raise UserError(f"{name} is {value!r}, but must be {', '.join(others)} or {last}.")
    return value


def number_check(wanted: str, holds: Callable[[Any], bool], stored: Any = float) -> Callable[[str, Any], Any]:
    """Make a `check(name, value)` that returns `stored(value)`. `wanted` says in words what `holds` tests."""

    def check(name: str, value: Any) -> Any:
        is_number = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
        if not (is_number and holds(value)):
            raise UserError(f"{name} is {value!r}, but must be {wanted}.")
        return stored(value)

    return check


check_fraction = number_check("a number from 0 to 1", lambda value: 0 <= value <= 1)
check_score = number_check("a score, such as 0.3", math.isfinite)


def check_counts(least: int = 1, most: float = math.inf, /, **counts: Any) -> None:
    """Each keyword's value must be None, or a whole number within the limits."""
    for name, value in counts.items():
        if value is not None and not (isinstance(value, Integral) and least <= int(value) <= most):
            wanted = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
            raise UserError(f"`{name}` is {value!r}: give a whole number {wanted}.")
