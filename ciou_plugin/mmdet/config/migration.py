"""Configs that release 0.1.0 wrote on top of a shipped recipe, whose NMS has changed since.

They hold only what differs from the recipe of that time, so merged into today's they would be another rule.
"""

from __future__ import annotations

import ast
from functools import reduce
from pathlib import Path
from typing import Any

from mmengine import Config

from ciou_plugin.hosts.recipes import FOLDER, FORMAT_1_NMS

HEADING = b"# Written by `ciou adapt`."  # later releases write another
PLACES = (("test_cfg",), ("test_cfg", "rcnn"))


def migrate(cfg: Config, path: Path) -> None:
    for place in PLACES:
        holder = reduce(lambda node, key: node.get(key) or {}, place, cfg.model)
        if (holder.get("nms") or {}).get("type") == "ClusterNMS" and (nms := _as_written(path, place)):
            holder["nms"] = nms


def _as_written(path: Path, place: tuple[str, ...]) -> dict[str, Any] | None:
    """The NMS that the file meant, or None if it is not of that release or does not build on a recipe."""
    if not path.read_bytes().startswith(HEADING):
        return None
    assignments = [node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.Assign)]
    source = {ast.unparse(node.targets[0]): ast.unparse(node.value) for node in assignments}
    try:  # the host has just run this same code
        base, model = path.parent / eval(source["_base_"], {}), eval(source.get("model", "{}"), {})
    except (KeyError, NameError, TypeError):  # it is no longer as it was written
        return None
    if not base.is_file():
        return None
    if base.resolve().is_relative_to(FOLDER):
        inherited: Any = {
            "type": "ClusterNMS",
            **FORMAT_1_NMS,
            **({"min_score": 0.01} if "small_mask" in base.name else {}),
        }
    elif (inherited := _as_written(base, place)) is None:
        return None
    own = reduce(lambda node, key: node.get(key) or {}, (*place, "nms"), model)
    return own if own.pop("_delete_", False) else inherited | own
