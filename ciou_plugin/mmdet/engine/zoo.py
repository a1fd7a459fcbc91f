"""The weights that MMDetection's model zoo lists for a config."""

from __future__ import annotations

from pathlib import Path

import mmengine
from mmengine import Config

from ciou_plugin.errors import as_user_error
from ciou_plugin.mmdet.config.loading import ZOO, config_path


def zoo_weights(config: str) -> str | None:
    """Those of the nearest config of the zoo that this one builds on. That one's own bases are other detectors."""
    path, zoo = config_path(config).resolve(), ZOO.resolve()
    if not path.is_relative_to(zoo):
        with as_user_error(f"{config} does not load", "fix it"):
            bases = [name if "::" in name else str(path.parent / name) for name in Config._get_base_files(str(path))]
        return next(filter(None, map(zoo_weights, bases)), None)
    listed = [model for file in path.parent.glob("metafile.y*ml") for model in mmengine.load(file).get("Models", ())]
    return next((model.get("Weights") for model in listed if Path(model.get("Config", "")).name == path.name), None)
