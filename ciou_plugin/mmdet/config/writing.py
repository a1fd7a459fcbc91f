"""Writing a config as the short Python text that turns a base config into it."""

import copy
import re
import textwrap
from collections.abc import Iterator, Mapping
from keyword import iskeyword
from pathlib import Path
from pprint import pformat
from typing import Any

from mmengine import Config, ConfigDict

from ciou_plugin.hosts import recipes
from ciou_plugin.hosts.config import Config as LoadedConfig
from ciou_plugin.hosts.keys import value_at

WIDTH = 120


def short_text(config: LoadedConfig, as_read: dict[str, Any], output: Path) -> str:
    """The config on top of its file, whose contents were `as_read`. The remarks among its changes head the text."""
    base, wanted = copy.deepcopy(as_read), config.cfg.to_dict()
    _spell_out(config, base, wanted)
    notes = [line for line in config.changes if not line.startswith(("model", "tta_model", "custom_imports"))]
    if config.path.suffix == ".py" and Config._is_lazy_import(str(config.path)):
        notes.append("The config is written whole: a text config cannot build on one that imports its classes.")
        code = [line for key in sorted(wanted) for line in _assignments(key, ..., wanted[key])]
    else:
        code = [f"_base_ = {_base_name(config, output)}", *_assignments("_base_", base, wanted)]
    if re.search(r"\b(inf|nan)\b", " ".join(code)):
        code = ['inf, nan = float("inf"), float("nan")', *code, "del inf, nan"]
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
        if section := value_at(wanted, key):  # or the config leaves this part to a default
            section.pop("_scope_", None)
            section.update(settings)
            parent, _, name = key.rpartition(".")
            if value_at(base, key):
                value_at(base, parent)[name] = None


def _base_name(config: LoadedConfig, output: Path) -> str:
    """How `output` names its base, as Python that MMEngine evaluates."""
    if recipe := recipes.name_of(config.path):
        return f'__import__("ciou_plugin").recipe({literal(recipe)})'
    if re.match(r"mmdet::\w+/", config.source):  # MMEngine takes no other folder names, such as gn+ws
        return literal(config.source.removesuffix(".py") + ".py")
    return literal(config.path_from(output))


def literal(value: Any, indent: int = 0) -> str:
    """Python for a config's value that starts at this column, broken where it would pass the margin."""
    text = pformat(value, width=max(WIDTH - indent, 1), sort_dicts=False).replace("\n", "\n" + " " * indent)
    return text.replace("{{", r"\x7b\x7b")  # MMEngine fills in {{...}} anywhere in a file, also inside strings


def _assignments(target: str, old: Any, new: Any) -> Iterator[str]:
    """The statements that turn `target` from `old` into `new`. The old value of a new key is `...`.

    They edit `_base_` in place. That reaches into lists, and leaves names such as `model` free for the user's lines.
    """
    if old == new:
        return
    keeps_keys = isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() <= new.keys()
    holds_parts = keeps_keys and any(isinstance(item, Mapping) for item in old.values())
    if holds_parts or (keeps_keys and old.get("type") == new.get("type")):  # so a new loss is written whole
        for key, value in new.items():
            is_name = str(key).isidentifier() and not iskeyword(key) and not hasattr(ConfigDict, key)
            step = f".{key}" if is_name else f"[{literal(key)}]"
            yield from _assignments(target + step, old.get(key, ...), value)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and isinstance(old[0], Mapping):
        for index, value in enumerate(new):
            yield from _assignments(f"{target}[{index}]", old[index], value)
    else:
        yield f"{target} = {literal(new, len(target) + 3)}"
