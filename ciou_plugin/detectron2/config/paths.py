"""Model-zoo names (`detectron2::COCO-Detection/...`) as configs, and as the bases of configs."""

from __future__ import annotations

import os
from pathlib import Path

import detectron2
from detectron2.config import LazyConfig
from omegaconf import DictConfig

from ciou_plugin.errors import UserError

ZOO = "detectron2::"


def config_path(name: str | os.PathLike[str]) -> Path:
    """The file that a path or a model-zoo name stands for."""
    _, in_zoo, rest = os.fspath(name).rpartition(ZOO)  # Detectron2 puts a config's folder in front of its base
    package = Path(detectron2.__file__).parent
    path = package / "model_zoo" / "configs" / rest if in_zoo else Path(rest)
    if path.is_file():
        return path
    if in_zoo:
        raise UserError(f"Detectron2's model zoo has no {rest}: name a file under {package / 'model_zoo' / 'configs'}.")
    raise UserError(f"The config {path} does not exist: check its path.")


def load_lazy_config(name: str | os.PathLike[str], beside: str = "") -> DictConfig:
    """`LazyConfig.load` for a model-zoo name or a path, which starts from the folder of the file `beside`."""
    return LazyConfig.load(str(config_path(Path(beside).parent / name)))
