"""LazyConfigs, laid out as Detectron2's lazyconfig_train_net.py expects them."""

from __future__ import annotations

import ast
import copy
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import LazyCall, LazyConfig, instantiate
from detectron2.modeling import RetinaNet
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import CascadeROIHeads, FastRCNNOutputLayers
from detectron2.solver import LRMultiplier
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn, optim

from ciou_plugin.detectron2.backbone import group_norm
from ciou_plugin.detectron2.config.base import Detectron2Config
from ciou_plugin.detectron2.config.parts import Head, Role, derives, find_ours
from ciou_plugin.detectron2.config.reading import ZOO, config_path, load_lazy_config
from ciou_plugin.detectron2.dense import CIoUFCOS, CIoURetinaNet, CIoURPN
from ciou_plugin.detectron2.nms import ClusterNMS
from ciou_plugin.detectron2.roi_heads import CIoUCascadeROIHeads, CIoUOutputLayers
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.detector import unread
from ciou_plugin.hosts.keys import defaults_of, flatten, sections
from ciou_plugin.hosts.schedule import Rescaling
from ciou_plugin.ops.loss_table import KINDS, SETTINGS
from ciou_plugin.ops.options import NMSOptions

OURS = {RPN: CIoURPN, FastRCNNOutputLayers: CIoUOutputLayers, RetinaNet: CIoURetinaNet, FCOS: CIoUFCOS}
ROLES: dict[type, Role] = {RPN: "rpn", FastRCNNOutputLayers: "roi", RetinaNet: "dense", FCOS: "dense"}
LOSS_ENTRIES = {"rpn": ("loss_rpn_cls", "loss_rpn_loc"), "roi": ("loss_cls", "loss_box_reg")}
KEYS = {
    "weights": "train.init_checkpoint",
    "batch_size": "dataloader.train.total_batch_size",
    "rate": "optimizer.lr",
    "max_iter": "train.max_iter",
    "optimizer": "optimizer._target_",
    "device": "train.device",
    "seed": "train.seed",
    "output_dir": "train.output_dir",
    "train_sets": "dataloader.train.dataset.names",
    "test_sets": "dataloader.test.dataset.names",
    "filter_empty": "dataloader.train.dataset.filter_empty",
    "workers": "dataloader.test.num_workers",
    "eval_period": "train.eval_period",
    "log_period": "train.log_period",
    "checkpoint_period": "train.checkpointer.period",
    "checkpointer": "train.checkpointer",
    "ddp": "train.ddp",
    "amp": "train.amp.enabled",
    "cudnn_benchmark": "train.cudnn_benchmark",
}
SECTIONS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")
OPTIONAL_KEYS = ("train.seed", "train.cudnn_benchmark")  # read by Detectron2, but in none of its configs


def _target(node: Any) -> Any:
    target = node.get("_target_") if isinstance(node, DictConfig) else None
    return locate(target) if isinstance(target, str) else target


def _defaults(target: Any) -> dict[str, Any]:
    """Our classes take the options of the NMS, or the losses' settings, as further keywords."""
    defaults = defaults_of(NMSOptions if target is ClusterNMS else target)
    return defaults | SETTINGS if derives(target, *OURS.values()) else defaults


class LazyHead(Head):
    """Its `loss_key` is the key of the whole part."""

    def __init__(self, config: PythonConfig, key: str, role: Role) -> None:
        self.config, self.loss_key, self.role, self.component = config, key, role, _target(config.get(key))
        self.ours = find_ours(self.component, OURS)
        fixed = {"box_reg_loss_type": "giou", "box_reg_loss_weight": 1.0}  # in a stock class with no such argument
        self.defaults = fixed | SETTINGS | _defaults(self.component)
        if role != "dense":  # these have it among their `loss_weight`
            self.defaults["box_reg_loss_weight"] = self._weights().get(LOSS_ENTRIES[role][1], 1.0)
        nms = self.get("nms")
        self.nms = instantiate(nms).options_at(self.get("test_nms_thresh")) if _target(nms) is ClusterNMS else None
        # The stock cascade runs the stock NMS whatever its layers hold, so it has to give way too.
        self.cascade_key, is_stage, _ = key.partition(".box_predictors.")
        self.cascade = is_stage and _target(config.get(self.cascade_key))
        if is_stage and not find_ours(self.cascade, {CascadeROIHeads: CIoUCascadeROIHeads}):
            self.component, self.ours = self.cascade, None

    @property
    def loss_settings(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: self.get(name) for name in SETTINGS if self.get(name) != SETTINGS[name]}

    def key(self, name: str) -> str:
        return f"{self.loss_key}.{name}"

    def _weights(self) -> dict[str, float]:
        """The RPN and the output layers take one weight for each of their losses, or one for both."""
        given = self.get("loss_weight")
        return dict(given) if isinstance(given, DictConfig) else dict.fromkeys(LOSS_ENTRIES[self.role], given)

    def set(self, name: str, value: Any) -> None:
        if name == "box_reg_loss_weight" and self.role != "dense" and value != self.get(name):
            name, value = "loss_weight", self._weights() | {LOSS_ENTRIES[self.role][1]: value}
        super().set(name, value)

    def set_nms(self, options: NMSOptions | None) -> None:
        if options and self.cascade is CascadeROIHeads:
            self.config.set(f"{self.cascade_key}._target_", CIoUCascadeROIHeads)
        if options is None:
            self.set("nms", None)
        elif options != self.nms:
            keywords = options.in_effect()
            if options.iou_threshold == self.get("test_nms_thresh"):
                del keywords["iou_threshold"]  # it follows the detector's
            self.set("nms", LazyCall(ClusterNMS)(**keywords))


class PythonConfig(Detectron2Config):
    suffixes = (".py",)

    def __init__(self, source: str, path: Path) -> None:
        super().__init__(source, path, load_lazy_config(path))
        if missing := [name for name in SECTIONS if name not in self.cfg]:
            raise UserError(
                f"{source} defines no {', '.join(missing)}: give a whole config, as lazyconfig_train_net.py takes."
            )
        # What gives the model masks. The C4 heads name no features.
        switch = "mask_in_features" if self.get("model.roi_heads.box_in_features") else "mask_head"
        self.keys = KEYS | {"masks": f"model.roi_heads.{switch}"}

    def get(self, key: str, default: Any = None) -> Any:
        return OmegaConf.select(self.cfg, key, default=default)

    def _put(self, key: str, value: Any) -> None:
        OmegaConf.update(self.cfg, key, value, merge=False)

    def _show(self, value: Any) -> str:
        """As Python source."""
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True)
        if isinstance(value, dict) and "_target_" in value:
            keywords = ", ".join(f"{name}={self._show(item)}" for name, item in value.items() if name != "_target_")
            return f"L({self._show(value['_target_'])})({keywords})"
        if inspect.isfunction(value) and value.__module__ not in sys.modules:  # defined in the config itself
            return " ".join(inspect.getsource(value).split())
        return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", repr(value))

    def _has_key(self, key: str) -> bool:
        """Detectron2 would add a misspelt key, which nothing then reads."""
        parent_key, _, name = key.rpartition(".")
        parent = self.get(parent_key) if parent_key else self.cfg
        if not isinstance(parent, DictConfig):
            return OmegaConf.is_list(parent) and name.isdigit() and int(name) < len(parent)
        if inspect.isfunction(target := _target(parent)) and inspect.getfullargspec(target).varkw:
            return True  # a function with ** refuses a wrong name itself, when it is called
        return name in list(parent) or key in OPTIONAL_KEYS or (target is not None and name in _defaults(target))

    def _merge(self, key: str, value: Any, parse: bool) -> None:
        if parse:
            scratch = LazyConfig.apply_overrides(OmegaConf.create(), [f"value={value or repr(value)}"])
            value = None if value == "None" else OmegaConf.to_container(scratch)["value"]  # type: ignore[index, call-overload]
        if isinstance(value, dict) and "_target_" not in value and isinstance(self.get(key), DictConfig):
            for name, item in value.items():
                self.set(f"{key}.{name}", item)
        else:
            self.set(key, value)

    def _bases(self, path: Path) -> Iterator[Path]:
        for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Call) and node.args and isinstance(name := node.args[0], ast.Constant):
                function = ast.unparse(node.func)
                prefix = ZOO if function.endswith("get_config") else ""
                if function.endswith(("load_lazy_config", "load_rel", "get_config")):
                    with suppress(UserError):  # a path from the working folder, which may have changed
                        yield config_path(path.parent / f"{prefix}{name.value!s}")

    def _parts(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each mapping in the model, with its key. Interpolations stay text, so that no part comes twice."""
        return sections(OmegaConf.to_container(self.cfg.model), "model")

    def heads(self) -> list[LazyHead]:
        parts = [(key, _target(self.get(key))) for key, _ in self._parts()]
        return [LazyHead(self, key, ROLES[base]) for key, target in parts for base in ROLES if derives(target, base)]

    def problems(self) -> Iterator[str]:
        for head in self.heads():
            if head.nms and head.cascade is CascadeROIHeads:
                fix = f"set {head.cascade_key}._target_ to CIoUCascadeROIHeads"
                yield unread(head.key("nms"), "CascadeROIHeads", fix)
            for name, value in head.loss_settings.items():
                if value != 0 and not (head.is_ours and name in KINDS.get(head.loss, ())):  # as in a YAML config
                    yield unread(head.key(name), f"the loss {head.loss!r}", "remove it, or use `ciou adapt`")

    def class_count_keys(self) -> list[str]:
        counting = [key for key, part in self._parts() if isinstance(part.get("num_classes"), int)]
        return [f"{key}.num_classes" for key in counting if "sem_seg" not in key]

    def values(self) -> dict[str, str]:
        return {key: self._show(value) for key, value in flatten(OmegaConf.to_container(self.cfg))}

    def short_text(self, output: Path) -> str:
        values = self.written_values().items()
        edits = [re.sub(r"\.(\d+)", r"[\1]", key) + f" = {self._show(value)}" for key, value in values]
        names = sorted(each.__name__ for each in (*OURS.values(), CIoUCascadeROIHeads, ClusterNMS))
        used = [name for name in names if re.search(rf"\b{name}\b", "\n".join(edits))]
        lines = [
            *(["from detectron2.config import LazyCall as L", ""] if any(" = L(" in edit for edit in edits) else []),
            f"from ciou_plugin.detectron2 import {', '.join([*used, 'load_lazy_config'])}",
            "",
            f"_base = load_lazy_config({self.base_as_seen_from(output)!r}, beside=__file__)",
            *(f"{name} = _base.{name}" for name in self.cfg if OmegaConf.is_config(self.cfg[name])),
            "",
            *edits,
        ]
        return "\n".join(lines) + "\n"

    def rescaled_rates(self, scale: Rescaling) -> dict[str, Any]:
        """The multiplier is a function of the share of the run that is done, so its decay follows any length."""
        if (share := self.get("lr_multiplier.warmup_length")) is None:
            return {}
        warm_up = replace(scale, old_warm_up=share * scale.old).warm_up
        return {"lr_multiplier.warmup_length": min(warm_up / scale.new, 1.0)}

    def build_model(self) -> nn.Module:
        if self.get("model.head.norm") == "GN":
            self.cfg.model.head.norm = group_norm
        return instantiate(self.cfg.model).to(self.cfg.train.device)

    def build_optimizer(self, model: nn.Module) -> tuple[optim.Optimizer, Any]:
        self.cfg.optimizer.params.model = model
        optimizer = instantiate(self.cfg.optimizer)
        del self.cfg.optimizer.params.model
        for group in optimizer.param_groups:  # Adam's betas would be saved as a class that torch 2.6 does not load
            group.update({key: tuple(value) for key, value in group.items() if isinstance(value, ListConfig)})
        return optimizer, LRMultiplier(optimizer, instantiate(self.cfg.lr_multiplier), self.cfg.train.max_iter)

    def build_mapper(self, training: bool) -> Any:
        return instantiate(self.cfg.dataloader["train" if training else "test"].mapper)

    def build_train_loader(self, records: list[dict[str, Any]], mapper: Any) -> Iterable[Any]:
        cfg = copy.deepcopy(self.cfg)  # whole, since a sampler may refer to the data set by interpolation
        cfg.dataloader.train.dataset = LazyCall(lambda: records)()
        cfg.dataloader.train.mapper = LazyCall(lambda: mapper)()
        return instantiate(cfg.dataloader.train)
