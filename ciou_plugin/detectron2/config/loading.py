"""From a file to a config of the right format."""

from ciou_plugin.detectron2.config.lazy import PythonConfig
from ciou_plugin.detectron2.config.reading import config_path, read_yaml
from ciou_plugin.detectron2.config.yacs import YamlConfig, load_yaml_config
from ciou_plugin.detectron2.engine.logs import logging_to
from ciou_plugin.errors import as_user_error
from ciou_plugin.hosts.keys import flatten

AnyConfig = YamlConfig | PythonConfig  # each builds its own model, optimizer, mapper and loader


@logging_to(None)
def read_config(source: str) -> AnyConfig:
    """`LazyConfig.save` writes YAML too."""
    path = config_path(source)
    with as_user_error(f"Detectron2 cannot load {source}", "fix the config"):
        if path.suffix == ".py" or any("_target_" in key.split(".") for key, _ in flatten(read_yaml(path))):
            return PythonConfig(source, path)
        return YamlConfig(source, path, load_yaml_config(path))
