"""Writing a config as the short Python text that turns a base config into it."""

from __future__ import annotations

import copy
import json
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from keyword import iskeyword
from operator import getitem
from pathlib import Path
from typing import Any

from mmengine import Config

from ciou_plugin.hosts import recipes
from ciou_plugin.hosts.config import Config as LoadedConfig
from ciou_plugin.mmdet.config.reading import ZOO

WIDTH = 120


def short_text(config: LoadedConfig, as_read: dict[str, Any], output: Path) -> str:
    """The config on top of its file, whose contents were `as_read`. The remarks among its changes head the text."""
    base, wanted = copy.deepcopy(as_read), config.cfg.to_dict()
    _spell_out(config, base, wanted)
    notes = [line for line in config.changes if not line.startswith(("model.", "tta_model."))]
    if config.path.suffix == ".py" and Config._is_lazy_import(str(config.path)):
        notes.append("The config is written whole: a text config cannot build on one that imports its classes.")
        code = list(statements({}, wanted))
    else:
        code = [f"_base_ = {_base_name(config, output)}", *statements(base, wanted)]
    comments = [f"# {row}" for note in ("Written by ciou-plugin.", *notes) for row in textwrap.wrap(note, WIDTH - 2)]
    return "\n".join([*comments, *code, ""])


def _spell_out(config: LoadedConfig, base: Any, wanted: Any) -> None:
    """Make the base differ at each loss and NMS that a recipe could change, so that those are written whole."""
    on_recipe = any(map(recipes.name_of, config.files))
    extra = {each.key: each.ours.in_effect() for each in config.detector.nms if each.ours}
    for each in config.detector.losses:
        if each.loss and (each.loss.ours or (on_recipe and not each.rpn)):
            extra[each.key] = {"kind": each.loss.name} if each.loss.ours else {}
    for key, settings in extra.items():
        *path, name = (int(part) if part.isdigit() else part for part in key.split("."))
        with suppress(LookupError, TypeError):  # the config or its base leaves this part to a default
            section = reduce(getitem, [*path, name], wanted)
            section.pop("_scope_", None)
            section.update(settings)
            if name in (parent := reduce(getitem, path, base)):
                parent[name] = None


def _base_name(config: LoadedConfig, output: Path) -> str:
    """How `output` names its base. MMEngine evaluates that, and reads a relative path from the file's folder."""
    source = config.path.absolute()
    if recipe := recipes.name_of(source):
        return f'__import__("ciou_plugin").recipe({literal(recipe)})'
    if config.source.startswith("mmdet::") and re.match(r"\w+/", name := source.relative_to(ZOO).as_posix()):
        return literal(f"mmdet::{name}")  # MMEngine takes no other folder names, such as gn+ws
    folder = Path(os.path.normpath(output.absolute())).parent
    nearby = [ancestor for ancestor in (folder, folder.parent, folder.parent.parent) if ancestor != ancestor.parent]
    is_near = folder == folder.resolve() and any(map(source.is_relative_to, nearby))  # a link makes ".." ambiguous
    return literal(os.path.relpath(source, folder) if is_near else str(source))


def literal(value: Any, indent: int | None = None, taken: int = 0) -> str:
    """Python for a config's value: on one line, or, given `indent`, broken where it would pass the margin."""
    if isinstance(value, str):  # MMEngine fills in {{...}} anywhere in a file, also inside strings
        return json.dumps(value, ensure_ascii=False).replace("{{", r"\x7b\x7b")
    if isinstance(value, Mapping) and all(map(_is_name, value)):
        opening, closing, items = "dict(", ")", [(f"{key}=", item) for key, item in value.items()]
    elif isinstance(value, Mapping):
        opening, closing, items = "{", "}", [(f"{literal(key)}: ", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        opening, closing = ("[", "]") if isinstance(value, list) else ("(", ")")
        items = [("", item) for item in value]
    else:
        return f'float("{value}")' if isinstance(value, float) and value - value != 0 else repr(value)
    comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
    line = opening + ", ".join(label + literal(item) for label, item in items) + comma + closing
    if indent is None or indent + taken + len(line) <= WIDTH:
        return line
    rows = (f"{' ' * (indent + 4)}{label}{literal(item, indent + 4, len(label) + 1)},\n" for label, item in items)
    return f"{opening}\n{''.join(rows)}{' ' * indent}{closing}"


def statements(base: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    """MMEngine merges dicts but replaces lists whole, so the dicts inside a list are edited in `_base_` instead."""
    edits: list[tuple[str, Any]] = []
    for target, value in [*sorted(_difference(base, wanted, "_base_", edits).items()), *edits]:
        yield f"{target} = {literal(value, 0, len(target) + 3)}"


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and key.isascii() and key.isidentifier() and not iskeyword(key)


def _step(key: Any) -> str:
    return f".{key}" if _is_name(key) and not hasattr(dict, key) else f"[{literal(key)}]"


def _is_dict_edit(old: Any, new: Any) -> bool:
    """Whether `new` is `old` with keys set. One of another type, such as a new loss, is written whole."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() <= new.keys()):
        return False
    return old.get("type") == new.get("type") or any(isinstance(item, Mapping) for item in old.values())


def _is_list_edit(old: Any, new: Any) -> bool:
    return isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and isinstance(old[0], Mapping)


def _difference(old: Mapping[str, Any], new: Mapping[str, Any], target: str, edits: list[tuple[str, Any]]) -> dict:
    """What to merge into `old`. What a merge cannot say goes to `edits`."""
    changes = {}
    for key, value in new.items():
        if key in old and old[key] == value:
            continue
        if _is_dict_edit(old.get(key), value):
            if inner := _difference(old[key], value, target + _step(key), edits):
                changes[key] = inner
        elif _is_list_edit(old.get(key), value):
            edits.extend(_assignments(old[key], value, target + _step(key)))
        else:
            changes[key] = {"_delete_": True, **value} if key in old and isinstance(value, Mapping) else value
    return changes


def _assignments(old: Any, new: Any, target: str) -> Iterator[tuple[str, Any]]:
    if old == new:
        return
    if _is_dict_edit(old, new):
        for key, value in new.items():
            yield from _assignments(old.get(key, ...), value, target + _step(key))
    elif _is_list_edit(old, new):
        for index, value in enumerate(new):
            yield from _assignments(old[index], value, f"{target}[{index}]")
    else:
        yield target, new
