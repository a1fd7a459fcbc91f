"""Groups of images that are not independent, such as the frames of one video or the tiles of one slide."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ciou_plugin.errors import UserError

EXAMPLE = "such as '(.*)_' for the part before the last underscore"


def number_groups(keys: Iterable[Hashable | None]) -> np.ndarray:
    """A number from 0 up for each key, shared by equal keys. Each None is a group of its own."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(object() if key is None else key, len(numbers)) for key in keys], np.int64)


def group_keys(names: Sequence[str], pattern: str) -> list[Hashable | None]:
    """What the regular expression finds in each file name: its bracketed parts, or else the whole match."""
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise UserError(f"`group_by` {pattern!r} is no regular expression ({error}): write one, {EXAMPLE}.") from None
    matches = (search(name.replace("\\", "/")) for name in names)
    keys: list[Hashable | None] = [found.groups() or found[0] if found and found[0] else None for found in matches]
    if names and not any(keys):
        raise UserError(
            f"`group_by` {pattern!r} matches no file name, such as {names[0]!r}: "
            f"write a regular expression for the part that a group's names share, {EXAMPLE}."
        )
    return keys
