"""Finding the heads and the imports in a config, and what they are, without building the model."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

from mmdet.models.dense_heads import YOLACTHead
from mmdet.registry import MODELS
from mmengine import Config, ConfigDict, Registry

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.keys import defaults_of, value_at
from ciou_plugin.mmdet.families import HEADS, OWNERS, Family, family_of
from ciou_plugin.mmdet.heads import EXTENSIONS, CompleteIoUHead, extended


def lookup(name: Any, registry: Registry = MODELS, scope: str | None = None) -> Any:
    """What a config's `type` stands for, or None. A toolbox such as MMYOLO has its own registries, in its `scope`."""
    if not isinstance(name, str):
        return name
    if scope not in (None, "mmdet"):
        with suppress(ImportError):
            import_module(f"{scope}.registry")
        if (own := registry.root.children.get(scope)) is not None and (found := own.get(name)) is not None:
            return found
    return registry.get(name)


def is_stock(code: Any) -> bool:
    """Whether a class or a function is the host's or ours, and not the user's."""
    return code.__module__.startswith(("mmdet.", "ciou_plugin."))


@dataclass(frozen=True)
class Part:
    """A module's dict in a config, and its key as an option names it."""

    path: str
    settings: ConfigDict
    outer_scope: str | None = None

    @property
    def scope(self) -> str | None:
        return self.settings.get("_scope_") or self.outer_scope

    def is_a(self, *classes: type, registry: Registry = MODELS) -> bool:
        found = lookup(self.settings.get("type"), registry, self.scope)
        return isinstance(found, type) and issubclass(found, classes)

    @property
    def cls(self) -> Any:
        name = self.settings.get("type")
        if lookup(name, scope=self.scope) is CompleteIoUHead:
            name = self.settings.get("head")
        if not isinstance(found := lookup(name, scope=self.scope), type):
            raise UserError(
                f"{self.path} has the type {name!r}, which is no registered class: add its module to custom_imports."
            )
        return extended(found) if name != self.settings["type"] else found

    @property
    def name(self) -> str:
        return self.cls.__name__

    @property
    def family(self) -> Family:
        return family_of(self.cls, HEADS)

    @property
    def reduction(self) -> str | None:
        """The one that this head's loss must have. A subclass with its own `loss_by_feat` may need another."""
        return self.family.reduction if self.family.reduction and is_stock(self.cls.loss_by_feat) else None

    @property
    def losses(self) -> list[Part]:
        """This head's box losses. One that it lacks has no settings."""
        return [Part(f"{self.path}.{name}", self.get(name) or {}, self.scope) for name in self.family.losses]

    def get(self, key: str) -> Any:
        """The value in the config, or else the constructor's default, or else None."""
        return self.settings[key] if key in self.settings else defaults_of(self.cls).get(key)

    def children(self, key: str) -> list[Part]:
        """The parts under a dotted key that may hold nothing, a dict or a list of dicts."""
        value = value_at(self.settings, key)
        if isinstance(value, list | tuple):
            return [Part(f"{self.path}.{key}.{index}", item, self.scope) for index, item in enumerate(value)]
        return [Part(f"{self.path}.{key}", value, self.scope)] if value else []

    def extend(self) -> None:
        """Turn an SSD, YOLOv3 or YOLACT head into ours, which loads the same checkpoints."""
        if self.cls in EXTENSIONS:
            self.settings.type = EXTENSIONS[self.cls].__name__
        elif extended(self.cls) is not self.cls:
            self.settings.update(type=CompleteIoUHead.__name__, head=self.settings.type)


class DetectorParts:
    """The parts of a config's detector that the loss and the NMS concern."""

    def __init__(self, cfg: Config) -> None:
        detector = Part("model", cfg.model, cfg.get("default_scope"))
        self.owners = [detector]  # from the whole model down to the part that holds the heads
        while value_at(detector.settings, "detector.type"):  # inside a tracker, or a teacher and student
            [detector] = detector.children("detector")
            self.owners.append(detector)
        self.cfg, self.detector = cfg, detector
        if roi_heads := detector.children("roi_head"):
            self.owners += roi_heads
            heads, rpn = roi_heads[0].children("bbox_head"), detector.children("rpn_head")
        else:
            keys = ("bbox_head", "rpn_head", "mask_head", "panoptic_head")
            heads, rpn = next(filter(None, map(detector.children, keys)), []), []
        self.heads = _stages(heads)  # those that regress the final boxes: one, or one for each stage
        self.rpn = _stages(rpn)  # the first stage of a two-stage detector
        # What the last head predicts with. Where the config has none, its path and its settings are empty.
        self.test_cfg, *_ = detector.children("test_cfg.rcnn" if roi_heads else "test_cfg") or [Part("", {})]

    @property
    def head(self) -> Part:
        return self.heads[-1]

    def obstacle(self, field: str) -> str:
        """Why the detector cannot take something, from the `no_` field of that name. Empty where it can."""
        for parts, table in ((self.owners, OWNERS), (self.heads, HEADS)):
            for part in parts:
                if reason := getattr(family_of(part.cls, table), field):
                    return f"{part.name} {reason}"
        return "" if self.heads else f"{self.detector.name} has no box head"

    @cached_property
    def no_nms(self) -> str:
        reason, settings = self.obstacle("no_nms"), self.test_cfg.settings
        if reason or settings.get("nms") or (settings and issubclass(self.head.cls, YOLACTHead)):
            return reason
        return f"the config gives {self.head.name} no test_cfg with an nms"

    @cached_property
    def nms_holders(self) -> list[Part]:
        """The dicts whose `nms` the model runs on its detections: the final one's first."""
        if self.no_nms:
            return []
        augmented = Part("tta_model.tta_cfg", value_at(self.cfg, "tta_model.tta_cfg", {}))
        return [self.test_cfg, augmented] if augmented.settings.get("nms") else [self.test_cfg]


def _stages(heads: list[Part]) -> list[Part]:
    return [stage for head in heads for stage in head.children("stages") or [head]]


def as_names(names: Any) -> tuple[str, ...]:
    """MMDetection takes one name in place of a list of them."""
    return (names,) if isinstance(names, str) else tuple(names)


def custom_imports(cfg: Config) -> tuple[str, ...]:
    return as_names(value_at(cfg, "custom_imports.imports", ()))


def add_import(cfg: Config, module: str) -> None:
    if module not in (imports := custom_imports(cfg)):
        cfg.custom_imports = {**value_at(cfg, "custom_imports", {}), "imports": [*imports, module]}
