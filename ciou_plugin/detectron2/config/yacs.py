"""YAML configs, and our keys in them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import detectron2
import yaml  # type: ignore[import-untyped, unused-ignore]
from detectron2 import modeling
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import DefaultTrainer
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.utils import comm
from torch import nn, optim

from ciou_plugin.detectron2 import dense, roi_heads
from ciou_plugin.detectron2.config.base import Detectron2Config
from ciou_plugin.detectron2.config.parts import Head, Role, derives, find_ours
from ciou_plugin.detectron2.config.reading import ZOO, config_path, read_yaml
from ciou_plugin.detectron2.loss import OLD_MOMENTUM, loss_settings
from ciou_plugin.detectron2.nms import nms_from_config
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts import recipes
from ciou_plugin.hosts.detector import unread
from ciou_plugin.hosts.keys import flatten, value_at
from ciou_plugin.hosts.schedule import Rescaling
from ciou_plugin.ops.loss_table import KINDS, SETTINGS
from ciou_plugin.ops.options import NMSOptions

OURS = {
    modeling.proposal_generator.RPN: dense.CIoURPN,
    modeling.StandardROIHeads: roi_heads.CIoUStandardROIHeads,
    modeling.roi_heads.Res5ROIHeads: roi_heads.CIoURes5ROIHeads,
    modeling.roi_heads.CascadeROIHeads: roi_heads.CIoUCascadeROIHeads,
    modeling.RetinaNet: dense.CIoURetinaNet,
}
KEYS = {
    "weights": "MODEL.WEIGHTS",
    "batch_size": "SOLVER.IMS_PER_BATCH",
    "rate": "SOLVER.BASE_LR",
    "max_iter": "SOLVER.MAX_ITER",
    "device": "MODEL.DEVICE",
    "seed": "SEED",
    "output_dir": "OUTPUT_DIR",
    "masks": "MODEL.MASK_ON",
    "train_sets": "DATASETS.TRAIN",
    "test_sets": "DATASETS.TEST",
    "filter_empty": "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
    "workers": "DATALOADER.NUM_WORKERS",
    "eval_period": "TEST.EVAL_PERIOD",
    "checkpoint_period": "SOLVER.CHECKPOINT_PERIOD",
    "amp": "SOLVER.AMP.ENABLED",
    "cudnn_benchmark": "CUDNN_BENCHMARK",
    "tta": "TEST.AUG.ENABLED",
    "precise_bn": "TEST.PRECISE_BN.ENABLED",
    "precise_bn_iters": "TEST.PRECISE_BN.NUM_ITER",
}
# For each role: its registry, and under MODEL the key of its name and the sections of its loss and of its NMS.
PLACES = {
    "rpn": (modeling.PROPOSAL_GENERATOR_REGISTRY, "PROPOSAL_GENERATOR.NAME", "RPN", None),
    "roi": (modeling.ROI_HEADS_REGISTRY, "ROI_HEADS.NAME", "ROI_BOX_HEAD", "ROI_HEADS"),
    "dense": (modeling.META_ARCH_REGISTRY, "META_ARCHITECTURE", "RETINANET", "RETINANET"),
}
NMS, WEIGHT = "MODEL.CIOU.NMS", "MODEL.RETINANET.BBOX_REG_LOSS_WEIGHT"


class YamlHead(Head):
    def __init__(self, config: YamlConfig, role: Role) -> None:
        registry, name_key, loss_section, nms_section = PLACES[role]
        self.config, self.role, self.loss_key = config, role, f"MODEL.{loss_section}.BBOX_REG_LOSS"
        self._keys = {
            "_target_": f"MODEL.{name_key}",
            "box_reg_loss_type": f"{self.loss_key}_TYPE",
            "box_reg_loss_weight": f"{self.loss_key}_WEIGHT",
            "test_score_thresh": f"MODEL.{nms_section}.SCORE_THRESH_TEST",
            "test_nms_thresh": f"MODEL.{nms_section}.NMS_THRESH_TEST",
            "test_topk_per_image": "TEST.DETECTIONS_PER_IMAGE",
            "max_detections_per_image": "TEST.DETECTIONS_PER_IMAGE",
            "test_topk_candidates": "MODEL.RETINANET.TOPK_CANDIDATES_TEST",
            "pre_nms_topk.1": "MODEL.RPN.PRE_NMS_TOPK_TEST",
            "post_nms_topk.1": "MODEL.RPN.POST_NMS_TOPK_TEST",
        }
        self.component = registry.get(self.get("_target_"))
        self.ours = find_ours(self.component, OURS)
        self.loss_settings = {
            name: value for name, value in config.loss_settings().items() if name in KINDS.get(self.loss, ())
        }
        nms = nms_from_config(config.cfg) if nms_section else None
        self.nms = nms.options_at(self.get("test_nms_thresh")) if nms and self.is_ours else None

    def key(self, name: str) -> str:
        """The arguments that only our classes take lie under MODEL.CIOU."""
        return self._keys.get(name, f"MODEL.CIOU.{name.upper()}")

    def set(self, name: str, value: Any) -> None:
        super().set(name, value.__name__ if name == "_target_" else value)

    def set_nms(self, options: NMSOptions | None) -> None:
        self.set("nms.enabled", options is not None)
        for name, value in options.keywords().items() if options else ():
            follows_stock = name == "iou_threshold" and value == self.get("test_nms_thresh")
            self.set(f"nms.{name}", None if follows_stock else value)


class _PluginCfgNode(CfgNode):
    @classmethod
    def load_yaml_with_base(cls, filename: str, allow_unsafe: bool = False) -> dict[str, Any]:
        # Detectron2 downloads an address, and also puts it before the names that such a file builds on.
        if "://" in str(filename) and ZOO not in filename and recipes.PREFIX not in filename:
            return super().load_yaml_with_base(filename, allow_unsafe)
        path = config_path(filename)
        if not any(isinstance(event, yaml.MappingStartEvent) for event in yaml.parse(path.read_bytes())):
            raise UserError(f"The config {path} holds no settings: give it some, such as a _BASE_ to build on.")
        return super().load_yaml_with_base(str(path), allow_unsafe)

    def freeze(self) -> None:
        """A training script calls this once its config is whole, which is when to refuse keys that nothing reads."""
        self._refuse_unread()
        super().freeze()

    def clone(self) -> CfgNode:
        """`DefaultPredictor` calls this, and never freezes."""
        self._refuse_unread()
        return super().clone()

    def _refuse_unread(self) -> None:
        for problem in YamlConfig("", Path(), self).problems():
            raise UserError(problem)

    # yacs merges nodes of one exact type only, and the nodes below the root are plain ones.
    _decode_cfg_value = CfgNode._decode_cfg_value


def add_ciou_config(cfg: CfgNode) -> None:
    """Add our keys to a config from `get_cfg()`, and let it follow bases that start with detectron2:: or ciou::."""
    cfg.MODEL.CIOU = CfgNode({name.upper(): default for name, default in SETTINGS.items()})
    nms = {"enabled": True, **NMSOptions().keywords(), "iou_threshold": None}
    cfg.MODEL.CIOU.NMS = CfgNode({name.upper(): default for name, default in nms.items()})
    cfg.MODEL.RETINANET.BBOX_REG_LOSS_WEIGHT = 1.0
    if type(cfg) is CfgNode:
        object.__setattr__(cfg, "__class__", _PluginCfgNode)  # this one object becomes the subclass


def _defaults() -> Any:
    cfg = get_cfg()
    add_ciou_config(cfg)
    return cfg


def load_yaml_config(path: Path) -> CfgNode:
    cfg = _defaults()
    fix = "fix the config, whose unknown keys may be a newer Detectron2's, or need a project's own script"
    with as_user_error(f"Detectron2 {detectron2.__version__} cannot load {path}", fix):
        cfg.merge_from_file(str(path))
    return cfg


class YamlConfig(Detectron2Config):
    keys, suffixes = KEYS, (".yaml", ".yml")

    def loss_settings(self) -> dict[str, Any]:
        """Those that differ from the defaults. All of a model's losses share them."""
        return {name: value for name, value in loss_settings(self.cfg).items() if value != SETTINGS[name]}

    def get(self, key: str, default: Any = None) -> Any:
        return value_at(self.cfg, key, default)

    def _put(self, key: str, value: Any) -> None:
        self.cfg.merge_from_list([key, value])

    def _merge(self, key: str, value: Any, parse: bool) -> None:
        present, decode = self.get(key), self.cfg._decode_cfg_value
        if parse and (value == "None" or not isinstance(present, str)):  # true, null and [p3, p4] are read as in a file
            value = yaml.safe_load(value) if isinstance(decode(value), str) else decode(value)
        if isinstance(value, str) and not isinstance(decode(value), str):
            value = repr(value)  # such as a folder named 2024, which yacs would take for a number
        self.set(key, float(value) if type(value) is int and isinstance(present, float) else value)

    def _bases(self, path: Path) -> Iterator[Path]:
        named = read_yaml(path).get("_BASE_", [])
        for name in [named] if isinstance(named, str) else named:
            if "://" not in name:
                yield config_path(path.parent / Path(name).expanduser())

    def training_lines(self, text: str) -> set[str]:
        """Defaults are left out, as a later Detectron2 or ciou-plugin adds keys to every YAML config."""
        defaults = YamlConfig("", Path(), _defaults()).text.splitlines()
        return super().training_lines(text) - {*defaults, f"MODEL.CIOU.MOMENTUM = {OLD_MOMENTUM}"}

    def _is_a(self, *architectures: type) -> bool:
        return derives(modeling.META_ARCH_REGISTRY.get(self.cfg.MODEL.META_ARCHITECTURE), *architectures)

    def heads(self) -> list[YamlHead]:
        roles: list[Role] = ["dense"] if self._is_a(modeling.RetinaNet) else []
        has_rpn = self.cfg.MODEL.PROPOSAL_GENERATOR.NAME != "PrecomputedProposals"
        if has_rpn and self._is_a(modeling.GeneralizedRCNN, modeling.ProposalNetwork):
            roles.append("rpn")
        if self._is_a(modeling.GeneralizedRCNN):
            roles.append("roi")
        return [YamlHead(self, role) for role in roles]

    def problems(self) -> Iterator[str]:
        keys = {f"MODEL.CIOU.{name.upper()}": name for name in self.loss_settings()}
        if nms_from_config(self.cfg) and self.get(NMS) != _defaults().MODEL.CIOU.NMS:
            keys[NMS] = ""
        if self.get(WEIGHT) != 1:
            keys[WEIGHT] = ""
        heads = self.heads() if keys else []  # a script may register its own components only later
        last = heads[-1] if heads else None
        for key, setting in keys.items():
            if not last or (key == WEIGHT and last.role != "dense"):
                yield unread(key, self.cfg.MODEL.META_ARCHITECTURE, "remove it")
            elif not any(head.is_ours for head in (heads if setting else [last])):
                ours = last.ours.__name__ if last.ours else "a class from ciou_plugin.detectron2"
                fix = f"set {last.key('_target_')} to {ours}, or use `ciou adapt`"
                yield unread(key, last.component.__name__, fix)
            elif setting and self.get(key) != 0 and not any(setting in head.loss_settings for head in heads):
                # A gate of 0 stays behind in the GIoU baselines that release 0.1.0 wrote.
                yield unread(key, f"the loss {last.loss!r}", "remove it, or choose a loss that has that setting")

    def values(self) -> dict[str, str]:
        return {key: repr(value) for key, value in flatten(self.cfg)}

    def short_text(self, output: Path) -> str:
        tree: dict[str, Any] = {}
        for key, value in flatten({"_BASE_": self.base_as_seen_from(output), **self.written_values()}):
            *sections, name = key.split(".")
            node = tree
            for section in sections:
                node = node.setdefault(section, {})
            node[name] = value
        return "# Written by ciou-plugin.\n" + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)

    def class_count_keys(self) -> list[str]:
        """A meta-architecture of the user's own may read either."""
        keys = {
            modeling.GeneralizedRCNN: "MODEL.ROI_HEADS.NUM_CLASSES",
            modeling.RetinaNet: "MODEL.RETINANET.NUM_CLASSES",
        }
        return [key for architecture, key in keys.items() if self._is_a(architecture)] or list(keys.values())

    def rescaled_rates(self, scale: Rescaling) -> dict[str, Any]:
        solver = self.cfg.SOLVER
        scale = replace(scale, old_warm_up=solver.WARMUP_ITERS)
        steps = {"SOLVER.STEPS": tuple(scale.milestones(solver.STEPS))} if "Step" in solver.LR_SCHEDULER_NAME else {}
        return {"SOLVER.WARMUP_ITERS": scale.warm_up, **steps}

    def build_model(self) -> nn.Module:
        self.cfg = DefaultTrainer.auto_scale_workers(self.cfg, comm.get_world_size())
        return modeling.build_model(self.cfg)

    def build_optimizer(self, model: nn.Module) -> tuple[optim.Optimizer, Any]:
        optimizer = build_optimizer(self.cfg, model)
        return optimizer, build_lr_scheduler(self.cfg, optimizer)

    def build_mapper(self, training: bool) -> Any:
        return DatasetMapper(self.cfg, training)

    def build_train_loader(self, records: list[dict[str, Any]], mapper: Any) -> Iterable[Any]:
        return build_detection_train_loader(self.cfg, mapper=mapper, dataset=records)
