"""A config's settings under the dotted keys that --cfg-options takes, for either host."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ciou_plugin.errors import UserError


def flatten(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value in nested mappings, and in lists of them."""
    if isinstance(node, list | tuple) and any(isinstance(item, Mapping) for item in _items(node)):
        node = dict(enumerate(node))
    if not (isinstance(node, Mapping) and node):
        yield path, node
        return
    for key, value in node.items():
        yield from flatten(value, f"{path}.{key}" if path else str(key))


def _items(node: list[Any] | tuple[Any, ...]) -> Iterator[Any]:
    for item in node:
        yield from _items(item) if isinstance(item, list | tuple) else [item]


def as_text(values: Mapping[str, str]) -> str:
    return "".join(f"{key} = {value}\n" for key, value in sorted(values.items()))


def lost_options(keys: Iterable[str], before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Those of the options' `keys` that a swap has set again, as it comes after them and writes a whole loss or NMS."""
    replaced = [name for name, value in before.items() if name not in after or after[name] != value]
    return [key for key in keys if any(f"{name}.".startswith(f"{key}.") for name in replaced)]


def refuse_lost_options(keys: Iterable[str]) -> None:
    for key in keys:
        raise UserError(
            f"--cfg-options {key} would have no effect, as the change of loss or NMS replaces it: "
            "drop it, or choose a loss and NMS that keep that setting, such as ciou-ungated for an aspect gate of 0."
        )
