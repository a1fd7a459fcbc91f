"""Checking single settings. Imports no torch."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Real
from typing import Any

from ciou_plugin.errors import UserError


def check_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        *others, last = map(repr, choices)
        raise UserError(f"{name} is {value!r}, but must be {', '.join(others)} or {last}.")


def is_number(value: Any) -> bool:
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


def check_fraction(name: str, value: Any) -> float:
    if not (is_number(value) and 0 <= value <= 1):
        raise UserError(f"{name} is {value!r}, but must be a number from 0 to 1.")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if not (is_number(value) and 1e-6 <= value <= 1e6):
        raise UserError(f"{name} is {value!r}, but must be a positive number, from 1e-6 to 1e6.")
    return float(value)
