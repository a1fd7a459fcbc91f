"""Our config keys, and model-zoo names (`detectron2::COCO-Detection/...`) as bases of both kinds of config."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import detectron2
from detectron2.config import CfgNode, LazyConfig
from omegaconf import DictConfig

from ciou_plugin.detectron2.loss import ASPECT_GATE
from ciou_plugin.errors import UserError
from ciou_plugin.ops.options import NMSOptions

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


class _PluginCfgNode(CfgNode):
    @classmethod
    def load_yaml_with_base(cls, filename: str, allow_unsafe: bool = False) -> dict[str, Any]:
        return super().load_yaml_with_base(str(config_path(filename)), allow_unsafe)

    def freeze(self) -> None:
        """A training script calls this once its config is whole, which is when to refuse keys that nothing reads."""
        from ciou_plugin.detectron2.config.yacs import YamlConfig  # which imports this module

        YamlConfig("", self).check()
        super().freeze()

    # yacs merges nodes of one exact type only, and the nodes below the root are plain ones.
    _decode_cfg_value = CfgNode._decode_cfg_value


def add_ciou_config(cfg: CfgNode) -> None:
    """Add our keys to a config from `get_cfg()`, and let its `merge_from_file` follow `_BASE_: detectron2::...`."""
    nms = {"enabled": True, **asdict(NMSOptions()), "iou_threshold": None}
    cfg.MODEL.CIOU = CfgNode({"ASPECT_GATE": ASPECT_GATE, "NMS": {key.upper(): value for key, value in nms.items()}})
    cfg.MODEL.RETINANET.BBOX_REG_LOSS_WEIGHT = 1.0
    if type(cfg) is CfgNode:
        object.__setattr__(cfg, "__class__", _PluginCfgNode)  # this one object becomes the subclass


def load_lazy_config(name: str | os.PathLike[str], beside: str = "") -> DictConfig:
    """`LazyConfig.load` for a model-zoo name or a path, which starts from the folder of the file `beside`."""
    return LazyConfig.load(str(config_path(Path(beside).parent / name)))
