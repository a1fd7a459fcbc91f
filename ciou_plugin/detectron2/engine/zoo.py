"""The weights that Detectron2's model zoo lists for a config."""

from __future__ import annotations

import re

from detectron2 import model_zoo

from ciou_plugin.detectron2.config.paths import ZOO, config_path

_BASE = re.compile(r"""^[^#\n]*?(_BASE_:|load_lazy_config\(|get_config\()\s*["']?([^"'\n]+?\.(?:ya?ml|py))\b""", re.M)


def zoo_weights(config: str) -> str | None:
    """Those of the nearest config of the zoo that this one builds on. That one's own bases are other detectors."""
    path = config_path(config).resolve()
    zoo = config_path(f"{ZOO}Base-RetinaNet.yaml").resolve().parent
    if not path.is_relative_to(zoo):
        named = _BASE.findall(path.read_text(encoding="utf-8"))
        bases = [ZOO + name if way == "get_config(" else str(path.parent / name) for way, name in named]
        return next(filter(None, map(zoo_weights, bases)), None)
    try:
        return model_zoo.get_checkpoint_url(path.relative_to(zoo).as_posix())
    except RuntimeError:  # it lists none
        return None
