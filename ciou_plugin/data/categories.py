"""From a file's categories to classes, which are matched between files and checkpoints by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats.coco import MAX_CLASSES, CategoryRecord, Id
from ciou_plugin.errors import UserError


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
    records: Sequence[CategoryRecord], used: set[Id], wanted: Sequence[str] | None, faults: Faults
) -> tuple[tuple[str, ...], tuple[Id | None, ...]]:
    """The classes' names, and their category ids, with None for a class that the file does not list.

    `used` holds the ids of the categories that have objects. `wanted` fixes the classes and their order.
    """
    if len(records) > MAX_CLASSES:
        raise UserError(f"{faults.file} has {len(records):,} categories: keep to the limit of {MAX_CLASSES:,}.")
    if wanted is not None and not records:  # a list of images alone
        return tuple(wanted), tuple(range(1, len(wanted) + 1))
    own = _own_classes(records, used, faults)
    names, own_ids = tuple(own if wanted is None else wanted), list(own.values())
    ids = tuple(None if at is None else own_ids[at] for at in match_names(names, list(own)))

    left_out = used.difference(ids)
    others = [name for name, id_ in own.items() if id_ in left_out]
    if others and (left_out == used or None in match_names(names, [plain(each.name) for each in records])):
        faults.add(
            f"the objects are of the classes {listed(others)}, which are not among the model's ({listed(names)})",
            "use a model that was trained on these classes, or give the categories the model's names",
        )
    elif others:
        faults.add(f"the classes {listed(others)} are not the model's", "their objects are left out", fatal=False)
    return names, ids


def _own_classes(records: Sequence[CategoryRecord], used: set[Id], faults: Faults) -> dict[str, Id]:
    """Each class's id. Roboflow adds a parent of all classes, which has no objects and is no class."""
    parents = {plain(record.supercategory) for record in records if record.supercategory != "none"}
    in_use = {plain(record.name) for record in records if record.id in used}
    own: dict[str, Id] = {}
    for record in records:
        name = plain(record.name)
        if record.id not in used and (name in in_use or (record.supercategory == "none" and name in parents)):
            continue
        if own.setdefault(name, record.id) != record.id and record.id in used:
            clash = f"the categories {own[name]!r} and {record.id!r} are both named {name!r}"
            faults.add(clash, "give each class a name of its own")
    return own
