"""Writing a config as the short Python text that turns a base config into it."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from keyword import iskeyword
from pathlib import Path
from typing import Any

from mmengine import Config

from ciou_plugin.files import write_text
from ciou_plugin.mmdet.config.loading import ZOO, config_path, load_config

WIDTH = 120


def write_config(base: str, cfg: Config, output: Path, changes: list[str]) -> list[str]:
    """Write `cfg` as a short config on top of `base`. Returns `changes`, whose remarks head the file."""
    source = config_path(base)
    if source.suffix == ".py" and Config._is_lazy_import(str(source)):
        changes = [*changes, "The config is written whole: a text config cannot build on one that imports its classes."]
        code = list(statements({}, cfg.to_dict()))
    else:
        code = [
            f"_base_ = {literal(_base_name(base, output))}",
            *statements(load_config(base).to_dict(), cfg.to_dict()),
        ]
    notes = ["Written by ciou-plugin.", *(line for line in changes if not line.startswith(("model.", "tta_model.")))]
    comments = [f"# {row}" for note in notes for row in textwrap.wrap(note, WIDTH - 2)]
    write_text(output, "\n".join([*comments, *code, ""]))
    return changes


def _base_name(config: str, output: Path) -> str:
    """How `output` names its base. MMEngine reads a relative name from the file's folder, not the working one."""
    source = config_path(config).absolute()
    if config.startswith("mmdet::") and re.match(r"\w+/", name := source.relative_to(ZOO).as_posix()):
        return f"mmdet::{name}"  # MMEngine takes no other folder names, such as gn+ws
    folder = Path(os.path.normpath(output.absolute())).parent
    if folder != folder.resolve():  # through a link, ".." has two meanings
        return str(source)
    nearby = [ancestor for ancestor in (folder, folder.parent, folder.parent.parent) if ancestor != ancestor.parent]
    return os.path.relpath(source, folder) if any(map(source.is_relative_to, nearby)) else str(source)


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
    """Whether `new` is `old` with keys set. Our NMS is written whole, should the base's change, as is a new loss."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() <= new.keys()):
        return False
    if new.get("type") == "ClusterNMS":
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
