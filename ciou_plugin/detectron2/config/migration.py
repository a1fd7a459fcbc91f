"""YAML configs of release 0.1.0, which would otherwise mean another NMS today."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from ciou_plugin.hosts.recipes import FOLDER, FORMAT_1_NMS
from ciou_plugin.ops.options import NMSOptions
from ciou_plugin.progress import note

HEADING = "# Written by ciou-plugin.\n"  # that release wrote none
RULE_KEYS = {"IOU_THRESHOLD", "CRITERION", "BETA", "DECAY", "SIGMA", "DECAY_BETA", "MERGE_THRESHOLD"}
DUMPED_KEYS = RULE_KEYS | {"ENABLED", "MIN_SCORE", "MAX_NUM"}  # later dumps have more


def nms_defaults() -> dict[str, Any]:
    """The keys under `MODEL.CIOU.NMS`."""
    defaults = {"enabled": True, **NMSOptions().keywords(), "iou_threshold": None}
    return {name.upper(): value for name, value in defaults.items()}


def migrate(loaded: dict[str, Any], path: Path) -> None:
    """Change what was `loaded` from the file and its bases."""
    nms = _nms_of(loaded)
    if nms.keys() == DUMPED_KEYS:  # its MIN_SCORE of 0.001 was the default, and no choice of the user's
        nms.update(nms_defaults() | nms | ({"MIN_SCORE": None} if nms["MIN_SCORE"] == 0.001 else {}))
    elif own := _written_on_recipe(path):  # it holds only what differed from the recipe of that time
        note(
            f"{path.name} has the form in which release 0.1.0 wrote configs, so its NMS builds on that release's rule."
        )
        nms.update(nms_defaults() | {name.upper(): value for name, value in FORMAT_1_NMS.items()} | own)


def _nms_of(tree: dict[str, Any]) -> dict[str, Any]:
    return ((tree.get("MODEL") or {}).get("CIOU") or {}).get("NMS") or {}


def _written_on_recipe(path: Path) -> dict[str, Any] | None:
    """The file's own NMS keys, if they change a shipped recipe's rule and the file is laid out as that release did."""
    text = path.read_bytes()
    if not text.startswith(b"_BASE_: ") or b"!!python" in text:
        return None
    tree = yaml.safe_load(text)
    own, on_recipe = _nms_of(tree), (path.parent / tree["_BASE_"]).resolve().is_relative_to(FOLDER)
    is_generated = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True).encode() == text
    return own if on_recipe and is_generated and own.keys() <= DUMPED_KEYS and own.keys() & RULE_KEYS else None
