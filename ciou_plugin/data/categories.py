"""From a file's categories to classes, which are matched between files and checkpoints by name."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats.coco import MAX_CLASSES, CategoryRecord, Id
from ciou_plugin.errors import UserError


class Classes(NamedTuple):
    names: tuple[str, ...]
    ids: tuple[Id | None, ...]  # None for a class that the file does not list
    labels: np.ndarray  # for each of the file's categories, its position in `names`, or -1


def plain(name: str | int) -> str:
    return unicodedata.normalize("NFC", str(name).strip())


def match_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """The position in `known` of each name, or None.

    Equal names are paired first. Of the rest, `_`, spaces and letter case do not matter where the match is unique.
    """
    exact = {plain(name): position for position, name in reversed(list(enumerate(known)))}
    found = [exact.get(plain(name)) for name in names]
    free = {position: _loose(known[position]) for position in set(exact.values()) - set(found)}
    wanted = {row: _loose(names[row]) for row, position in enumerate(found) if position is None}
    offers, claims = Counter(free.values()), Counter(wanted.values())
    positions = {key: position for position, key in free.items()}
    for row, key in wanted.items():
        if offers[key] == claims[key] == 1:
            found[row] = positions[key]
    return found


def _loose(name: str) -> str:
    return re.sub(r"[\s_]", "", plain(name)).casefold().replace("(stero", "(stereo")  # as MMDetection corrects LVIS


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def choose_classes(
    records: Sequence[CategoryRecord], counts: np.ndarray, wanted: Sequence[str] | None, faults: Faults
) -> Classes:
    """`counts` holds the number of objects of each category. `wanted` fixes the classes and their order."""
    if len(records) > MAX_CLASSES:
        raise UserError(f"{faults.file} has {len(records):,} categories: keep to the limit of {MAX_CLASSES:,}.")
    if wanted is not None and not records:  # a list of images alone
        return Classes(tuple(wanted), tuple(range(1, len(wanted) + 1)), np.empty(0, np.int64))
    own = _own_classes(records, counts, faults)
    names = tuple(own) if wanted is None else tuple(wanted)
    places = list(own.values())
    positions = [None if at is None else places[at] for at in match_names(names, list(own))]
    labels = np.full(len(records), -1)
    for label, position in enumerate(positions):
        if position is not None:
            labels[position] = label

    others = [name for name, position in own.items() if counts[position] and labels[position] < 0]
    absent = None in match_names(names, [plain(record.name) for record in records])
    if others and (absent or not counts[labels >= 0].any()):
        faults.add(
            f"the objects are of the classes {listed(others)}, which are not among the model's ({listed(names)})",
            "use a model that was trained on these classes, or give the categories the model's names",
        )
    elif others:
        faults.add(f"the classes {listed(others)} are not the model's", "their objects are left out", fatal=False)
    return Classes(names, tuple(None if at is None else records[at].id for at in positions), labels)


def _own_classes(records: Sequence[CategoryRecord], counts: np.ndarray, faults: Faults) -> dict[str, int]:
    """Each class's position in `records`. Roboflow adds a parent of all classes, which has no objects and is none."""
    names = [plain(record.name) for record in records]
    parents = {plain(record.supercategory) for record in records if record.supercategory != "none"}
    in_use = {name for name, count in zip(names, counts, strict=True) if count}
    own: dict[str, int] = {}
    clashes = []
    for position, (record, name) in enumerate(zip(records, names, strict=True)):
        if not counts[position] and (name in in_use or (record.supercategory == "none" and name in parents)):
            continue
        if own.setdefault(name, position) != position and counts[position]:
            clashes.append(f"the categories {records[own[name]].id!r} and {record.id!r} are both named {name!r}")
    faults.add_each(clashes, str, "give each class a name of its own")
    return own
