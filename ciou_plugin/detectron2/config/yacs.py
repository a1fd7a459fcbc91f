"""YAML configs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import yaml  # type: ignore[import-untyped]
from detectron2 import modeling
from detectron2.config import get_cfg
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import DefaultTrainer
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import CascadeROIHeads
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.utils import comm
from torch import nn

import ciou_plugin.detectron2 as plugin
from ciou_plugin.detectron2.config.base import Config, Role, Settings, Site, derives, find_ours
from ciou_plugin.detectron2.config.loading import config_path
from ciou_plugin.detectron2.nms import nms_from_config
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.keys import flatten
from ciou_plugin.ops.options import NMSOptions

OURS = {
    RPN: plugin.CIoURPN,
    modeling.StandardROIHeads: plugin.CIoUStandardROIHeads,
    modeling.roi_heads.Res5ROIHeads: plugin.CIoURes5ROIHeads,
    CascadeROIHeads: plugin.CIoUCascadeROIHeads,
    modeling.RetinaNet: plugin.CIoURetinaNet,
}
# For each role: its registry, and under MODEL the key of its name and the sections of its loss and of its NMS.
PLACES = {
    "rpn": (modeling.PROPOSAL_GENERATOR_REGISTRY, "PROPOSAL_GENERATOR.NAME", "RPN", None),
    "roi": (modeling.ROI_HEADS_REGISTRY, "ROI_HEADS.NAME", "ROI_BOX_HEAD", "ROI_HEADS"),
    "dense": (modeling.META_ARCH_REGISTRY, "META_ARCHITECTURE", "RETINANET", "RETINANET"),
}
NMS, GATE = "MODEL.CIOU.NMS", "MODEL.CIOU.ASPECT_GATE"


class YamlSite(Site):
    def __init__(self, config: YamlConfig, role: Role) -> None:
        registry, name, loss_section, nms_section = PLACES[role]
        self._config, self._name_key, self._loss_key = config, f"MODEL.{name}", f"MODEL.{loss_section}.BBOX_REG_LOSS"
        self.role, self.component = role, registry.get(config.get(self._name_key))
        self.ours = find_ours(self.component, OURS)
        self.loss, self.weight = config.get(f"{self._loss_key}_TYPE"), config.get(f"{self._loss_key}_WEIGHT")
        self.nms_threshold = config.get(f"MODEL.{nms_section}.NMS_THRESH_TEST") if nms_section else None
        self.score_threshold = config.get(f"MODEL.{nms_section}.SCORE_THRESH_TEST") if nms_section else None

    def use_ours(self) -> None:
        self._config.set(self._name_key, self.ours.__name__)
        self.component = self.ours

    def set_loss(self, name: str) -> None:
        self._config.set(f"{self._loss_key}_TYPE", name)

    def set_aspect_gate(self, gate: float) -> None:
        self._config.set(GATE, gate)

    def set_weight(self, weight: float) -> None:
        self._config.set(f"{self._loss_key}_WEIGHT", weight)

    def set_nms(self, options: NMSOptions | None) -> None:
        self._config.set(f"{NMS}.ENABLED", options is not None)
        for name, value in asdict(options).items() if options else ():
            follows_stock = name == "iou_threshold" and value == self.nms_threshold
            self._config.set(f"{NMS}.{name.upper()}", None if follows_stock else value)


def _defaults() -> Any:
    cfg = get_cfg()
    plugin.add_ciou_config(cfg)
    return cfg


class YamlConfig(Config):
    key_of_weights = "MODEL.WEIGHTS"
    suffixes = (".yaml", ".yml")

    def __init__(self, source: str, loaded: Any = None) -> None:
        super().__init__(source)
        self.cfg = loaded or _defaults()
        if not loaded:
            self.cfg.merge_from_file(str(config_path(source)))

    def get(self, key: str) -> Any:
        return reduce(lambda node, name: node[name], key.split("."), self.cfg)

    def _put(self, key: str, value: Any) -> None:
        self.cfg.merge_from_list([key, value])

    def apply_option(self, key: str, text: str) -> None:
        current = dict(flatten(self.cfg))
        if key not in current:
            raise KeyError(key)
        value = self.cfg._decode_cfg_value(text)
        if isinstance(current[key], str) and not isinstance(value, str):
            value = repr(text)  # such as a folder named 2024; yacs decodes it once more
        elif isinstance(value, str) and not isinstance(current[key], str):
            value = yaml.safe_load(text)  # true, null and [p3, p4], as a config file spells them
        self.set(key, float(value) if type(value) is int and isinstance(current[key], float) else value)

    def sites(self) -> list[Site]:
        architecture = modeling.META_ARCH_REGISTRY.get(self.cfg.MODEL.META_ARCHITECTURE)
        roles: list[Role] = []
        if derives(architecture, modeling.RetinaNet):
            roles.append("dense")
        has_rpn = self.cfg.MODEL.PROPOSAL_GENERATOR.NAME != "PrecomputedProposals"
        if has_rpn and derives(architecture, modeling.GeneralizedRCNN, modeling.ProposalNetwork):
            roles.append("rpn")
        if derives(architecture, modeling.GeneralizedRCNN):
            roles.append("roi")
        return [YamlSite(self, role) for role in roles]

    def check(self) -> None:
        nms, defaults = nms_from_config(self.cfg), _defaults().MODEL
        has_our_nms = nms is not None and self.get(NMS) != defaults.CIOU.NMS
        has_our_weight = self.cfg.MODEL.RETINANET.BBOX_REG_LOSS_WEIGHT != defaults.RETINANET.BBOX_REG_LOSS_WEIGHT
        for site in self.sites() if has_our_nms or has_our_weight else ():
            if site.role != "rpn" and not site.is_ours and (has_our_nms or site.role == "dense"):
                key = NMS if has_our_nms else "MODEL.RETINANET.BBOX_REG_LOSS_WEIGHT"
                ours = site.ours.__name__ if site.ours else "a class from ciou_plugin.detectron2"
                raise UserError(
                    f"{key} is set, but {site.component.__name__} would ignore it: "
                    f"set MODEL.{PLACES[site.role][1]} to {ours}, or use `ciou adapt`."
                )

    def settings(self) -> Settings:
        cfg, model = self.cfg, self.cfg.MODEL
        architecture = modeling.META_ARCH_REGISTRY.get(model.META_ARCHITECTURE)
        return Settings(
            architecture=architecture,
            masks=model.MASK_ON,
            keypoints=model.KEYPOINT_ON,
            needs_proposals=model.LOAD_PROPOSALS,
            num_classes=(model.RETINANET if derives(architecture, modeling.RetinaNet) else model.ROI_HEADS).NUM_CLASSES,
            train_sets=cfg.DATASETS.TRAIN,
            test_sets=cfg.DATASETS.TEST,
            seed=cfg.SEED,
            output_dir=cfg.OUTPUT_DIR,
            device=model.DEVICE,
            weights=model.WEIGHTS,
            batch_size=cfg.SOLVER.IMS_PER_BATCH,
            workers=cfg.DATALOADER.NUM_WORKERS,
            filter_empty=cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS,
            max_iter=cfg.SOLVER.MAX_ITER,
            eval_period=cfg.TEST.EVAL_PERIOD,
            log_period=20,
            checkpointing={"period": cfg.SOLVER.CHECKPOINT_PERIOD},
            ddp={"broadcast_buffers": False},
            amp=cfg.SOLVER.AMP.ENABLED,
            cudnn_benchmark=cfg.CUDNN_BENCHMARK,
            tta=cfg.TEST.AUG.ENABLED,
            precise_bn_iters=cfg.TEST.PRECISE_BN.NUM_ITER if cfg.TEST.PRECISE_BN.ENABLED else 0,
            draws_pictures=cfg.VIS_PERIOD > 0,
        )

    def lines(self) -> list[str]:
        return [f"{key} = {value!r}" for key, value in sorted(dict(flatten(self.cfg)).items())]

    def short_text(self, output: Path) -> str:
        tree: dict[str, Any] = {"_BASE_": self.base_as_seen_from(output)}
        for key, value in self.edits.items():
            *sections, name = key.split(".")
            reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[name] = value
        return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)

    def saved_text(self, output: Path) -> str:
        return self.cfg.dump()

    def prepare(self, num_classes: int, device: torch.device) -> None:
        self.cfg.MODEL.DEVICE = str(device)
        self.cfg.MODEL.ROI_HEADS.NUM_CLASSES = self.cfg.MODEL.RETINANET.NUM_CLASSES = num_classes
        self.cfg = DefaultTrainer.auto_scale_workers(self.cfg, comm.get_world_size())

    def build_model(self) -> nn.Module:
        return modeling.build_model(self.cfg)

    def build_optimizer(self, model: nn.Module) -> tuple[torch.optim.Optimizer, Any]:
        optimizer = build_optimizer(self.cfg, model)
        return optimizer, build_lr_scheduler(self.cfg, optimizer)

    def build_mapper(self, training: bool) -> Any:
        return DatasetMapper(self.cfg, training)

    def build_train_loader(self, records: list[dict[str, Any]], mapper: Any) -> Iterable[Any]:
        return build_detection_train_loader(self.cfg, mapper=mapper, dataset=records)
