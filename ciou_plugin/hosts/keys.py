"""A config's settings under the dotted keys that options name, for either host."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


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
