"""From a file to a config of the right format."""

import yaml  # type: ignore[import-untyped, unused-ignore]

from ciou_plugin.detectron2.config.base import Detectron2Config
from ciou_plugin.detectron2.config.lazy import PythonConfig
from ciou_plugin.detectron2.config.paths import config_path
from ciou_plugin.detectron2.config.yacs import YamlConfig
from ciou_plugin.detectron2.engine.logs import logging_to
from ciou_plugin.errors import as_user_error
from ciou_plugin.hosts.keys import flatten


@logging_to(None)
def read_config(source: str) -> Detectron2Config:
    """`LazyConfig.save` writes YAML too. The loader that looks for its keys builds no object that a tag asks for."""
    path = config_path(source)
    with as_user_error(f"Detectron2 cannot load {source}", "fix the config"):
        keys = () if path.suffix == ".py" else dict(flatten(yaml.load(path.read_bytes(), yaml.BaseLoader)))
        is_lazy = path.suffix == ".py" or any("_target_" in key.split(".") for key in keys)
        return PythonConfig(source) if is_lazy else YamlConfig(source)
