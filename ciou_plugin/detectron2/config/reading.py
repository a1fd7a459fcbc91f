"""Reading a config's file, by its path, its model-zoo name (`detectron2::...`) or its recipe (`ciou::...`)."""

import os
from pathlib import Path
from typing import Any

import detectron2
import yaml  # type: ignore[import-untyped, unused-ignore]
from detectron2.config import LazyConfig
from omegaconf import DictConfig

from ciou_plugin.errors import UserError
from ciou_plugin.hosts import recipes

ZOO, ZOO_FOLDER = "detectron2::", Path(detectron2.__file__).resolve().parent / "model_zoo" / "configs"


def config_path(name: str | os.PathLike[str]) -> Path:
    """The file that a path or a name stands for. Detectron2 puts a config's folder in front of its base's name."""
    _, is_recipe, rest = os.fspath(name).rpartition(recipes.PREFIX)
    if is_recipe:
        return Path(recipes.recipe(f"detectron2/{rest.removeprefix('detectron2/')}"))
    _, in_zoo, rest = rest.rpartition(ZOO)
    if (path := ZOO_FOLDER / rest if in_zoo else Path(rest)).is_file():
        return path
    if in_zoo:
        raise UserError(f"Detectron2's model zoo has no {rest}: name a file under {ZOO_FOLDER}.")
    raise UserError(f"The config {path} does not exist: check its path.")


def read_yaml(path: Path) -> Any:
    """With every value as text, so that no object is built that a tag asks for."""
    return yaml.load(path.read_bytes(), yaml.BaseLoader)


def load_lazy_config(name: str | os.PathLike[str], beside: str = "") -> DictConfig:
    """`LazyConfig.load` for a name or a path, which starts from the folder of the file `beside`."""
    return LazyConfig.load(str(config_path(Path(beside).parent / name)))
