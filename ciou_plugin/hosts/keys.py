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


def check_options_survive(options: Iterable[str], before: Iterable[str], after: Iterable[str]) -> None:
    """A swap comes after the options, and writes a whole loss and a whole NMS. The lines read `key = value`."""
    lost = set(before) - set(after)
    for key in (option.partition("=")[0] for option in options):
        if any(line.startswith((f"{key} = ", f"{key}.")) for line in lost):
            raise UserError(
                f"--cfg-options {key} would have no effect, as the change of loss or NMS replaces it: "
                "drop it, or give it with a config that already has that loss and NMS."
            )
