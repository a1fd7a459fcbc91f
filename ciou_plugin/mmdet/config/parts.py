"""Finding the heads in a config, and what they are, without building the model."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mmdet.registry import MODELS
from mmengine import Config, ConfigDict, Registry

from ciou_plugin.errors import UserError
from ciou_plugin.mmdet.families import HEADS, OWNERS, Family, family_of
from ciou_plugin.mmdet.heads import EXTENSIONS, CompleteIoUHead, extended


def lookup(name: Any, registry: Registry = MODELS) -> Any:
    """What a config's `type` stands for, or None."""
    return registry.get(name) if isinstance(name, str) else name


def is_a(settings: Mapping[str, Any], kinds: tuple[type, ...], registry: Registry = MODELS) -> bool:
    found = lookup(settings.get("type"), registry)
    return isinstance(found, type) and issubclass(found, kinds)


@dataclass(frozen=True)
class Part:
    """A module's dict in a config, and its key as --cfg-options takes it."""

    path: str
    settings: ConfigDict

    @property
    def cls(self) -> type:
        name = self.settings.get("type")
        if lookup(name) is CompleteIoUHead:
            name = self.settings.get("head")
        if not isinstance(found := lookup(name), type):
            raise UserError(
                f"{self.path} has the type {name!r}, which is no registered class: add its module to custom_imports."
            )
        return extended(found) if name != self.settings.type else found

    @property
    def name(self) -> str:
        return self.cls.__name__

    @property
    def family(self) -> Family:
        unknown = "derives from none of MMDetection's box heads"
        return family_of(self.cls, HEADS) or Family(no_loss=unknown, no_nms=unknown)

    def get(self, key: str) -> Any:
        """The value in the config, or else the constructor's default, or else None."""
        if key in self.settings:
            return self.settings[key]
        for constructor in (vars(base)["__init__"] for base in self.cls.__mro__ if "__init__" in vars(base)):
            parameters = inspect.signature(constructor).parameters
            if key in parameters:
                return None if parameters[key].default is inspect.Parameter.empty else parameters[key].default
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                break  # it passes nothing on to its base class
        return None

    def children(self, key: str) -> list[Part]:
        """The parts under a key that may hold nothing, a dict or a list of dicts."""
        value = self.settings.get(key)
        if isinstance(value, list | tuple):
            return [Part(f"{self.path}.{key}.{index}", item) for index, item in enumerate(value)]
        return [Part(f"{self.path}.{key}", value)] if value else []

    def extend(self) -> Iterator[str]:
        """Turn an SSD, YOLOv3 or YOLACT head into ours, and say so."""
        before = self.cls
        if extended(before) is before:
            return
        if before in EXTENSIONS:
            self.settings.type = EXTENSIONS[before].__name__
        else:
            self.settings.update(type=CompleteIoUHead.__name__, head=self.settings.type)
        yield f"{self.path}: {before.__name__} -> {self.settings.type}, which loads the same checkpoints."


@dataclass(frozen=True)
class Anatomy:
    """The parts of a detector that the loss and the NMS concern."""

    detector: Part
    owners: list[Part]  # from the whole model down to the part that holds the heads
    heads: list[Part]  # those that regress the final boxes: one, or one for each stage
    test_cfg: Part | None  # what the last of them predicts with

    def obstacle(self, field: str) -> str:
        """Why the detector cannot take something, from the `no_` field of that name. Empty where it can."""
        families = [(owner, family_of(owner.cls, OWNERS)) for owner in self.owners]
        for part, family in [*families, *((head, head.family) for head in self.heads)]:
            if reason := getattr(family, field, ""):
                return f"{part.name} {reason}"
        return "" if self.heads else f"{self.detector.name} has no box head"


def dissect(cfg: Config) -> Anatomy:
    detector = Part("model", cfg.model)
    owners = [detector]
    while (inner := detector.children("detector")) and "type" in inner[0].settings:  # trackers, teacher and student
        detector = inner[0]
        owners.append(detector)
    test_cfg = detector.children("test_cfg")
    if roi_heads := detector.children("roi_head"):
        owners += roi_heads
        heads = roi_heads[0].children("bbox_head")
        test_cfg = test_cfg and test_cfg[0].children("rcnn")
    else:
        keys = ("bbox_head", "rpn_head", "mask_head", "panoptic_head")
        heads = next(filter(None, map(detector.children, keys)), [])
        heads = [stage for head in heads for stage in head.children("stages") or [head]]
    return Anatomy(detector, owners, heads, test_cfg[0] if test_cfg else None)
