"""What the rest of the adapter needs from a config, in either format."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import detectron2
import torch
from torch import nn

from ciou_plugin.detectron2.config.paths import ZOO, ZOO_FOLDER, config_path
from ciou_plugin.detectron2.config.report import report
from ciou_plugin.detectron2.config.swap import apply_swap, honour_thresholds, options_for_other_nms
from ciou_plugin.errors import UserError, as_user_error, did_you_mean
from ciou_plugin.hosts import recipes
from ciou_plugin.hosts.config import Config, Options, Summary
from ciou_plugin.hosts.detector import DetectorSettings, Limit
from ciou_plugin.hosts.schedule import Rescaling
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.ops.options import NMSOptions

Role = Literal["rpn", "roi", "dense"]
IMAGE_FORMAT = re.compile(r"^INPUT\.FORMAT$|mapper\.image_format$")
RAW_FORMATS = ("None", "'RGBA'", "'RGBX'", "'CMYK'", "'I'", "'I;16'", "'F'")  # which 8-bit RGB cannot give


@dataclass(frozen=True)
class Settings:
    """The plain values that both formats of config hold, under keys of their own."""

    masks: bool
    train_sets: Sequence[str]  # names in Detectron2's catalog
    test_sets: Sequence[str]
    seed: int
    output_dir: str
    optimizer: str  # its class's name
    batch_size: int
    workers: int
    filter_empty: bool
    max_iter: int
    eval_period: int
    checkpointing: Mapping[str, Any]  # for PeriodicCheckpointer
    ddp: Mapping[str, Any]  # for create_ddp_model
    amp: bool
    cudnn_benchmark: bool
    tta: bool = False
    precise_bn_iters: int = 0
    log_period: int = 20


class Head(ABC):
    """A part of the model that has a box loss: the RPN, the ROI heads, or a one-stage detector."""

    role: Role
    component: Any  # its class
    ours: Any  # the class of ours that it is, derives from or can give way to; None if there is none
    loss_key: str
    loss: str
    loss_settings: Mapping[str, Any]  # those of our losses that differ from the defaults
    weight: float
    limits: Sequence[Limit]
    # The rest is not for the RPN, whose NMS is not the final one.
    nms_key: str = ""
    nms: NMSOptions | None = None  # ours, as it runs
    nms_threshold: float | None = None  # of the stock NMS
    score_threshold_key: str | None = None
    score_threshold: float | None = None
    cap_key: str | None = None

    @abstractmethod
    def use_ours(self) -> None:
        """Put our classes in the stock ones' place."""

    @abstractmethod
    def set_loss(self, name: str, settings: Mapping[str, Any]) -> None:
        """Settings that are not given go back to their defaults."""

    @abstractmethod
    def set_weight(self, weight: float) -> None: ...

    @abstractmethod
    def set_nms(self, options: NMSOptions | None) -> None: ...

    @abstractmethod
    def own_keys(self) -> list[str]:
        """Those of its class, its loss and its NMS."""

    @property
    def is_ours(self) -> bool:
        return self.ours is not None and issubclass(self.component, self.ours)


class Detectron2Config(Config):
    """A config in either format. It remembers what was set in it, to be written as a short file on its base."""

    host, zoo = "detectron2", ZOO_FOLDER
    not_for_training = re.compile(
        r"MODEL\.CIOU\.NMS\.|MODEL\.\S*_TEST |TEST\.(AUG|DETECTIONS)"  # of a YAML config, and then of a LazyConfig
        r"|model\.(\S*\.)?(nms[. ]|test_\w+ |max_detections_per_image )"
    )
    device_key: str
    interval_keys: tuple[str, ...]  # between validations and between checkpoints

    def __init__(self, source: str, cfg: Any) -> None:
        super().__init__(source, config_path(source) if source else Path(), cfg)
        self.edits: dict[str, Any] = {}

    def copy(self) -> Any:
        new = super().copy()
        new.edits = dict(self.edits)
        return new

    def set(self, key: str, value: Any) -> None:
        if self._show(self.get(key)) != self._show(value):
            self._put(key, value)
            self.edits[key] = value

    def changes_since(self, earlier: Detectron2Config) -> list[str]:
        shown = ((key, self._show(earlier.get(key)), self._show(self.get(key))) for key in self.edits)
        return [f"{key}: {old} -> {new}" for key, old, new in shown if old != new]

    def base_as_seen_from(self, output: Path) -> str:
        if recipes.name_of(self.path):
            return recipes.PREFIX + self.path.stem
        return self.source if self.source.startswith(ZOO) else self.path_from(output)

    def written_values(self) -> dict[str, Any]:
        """The edits, and all that our classes read, which a later recipe must not change."""
        keys = [key for head in self.heads() if head.is_ours for key in head.own_keys()]
        return self.edits | {key: self.get(key) for key in keys}

    def saved_text(self, output: Path) -> str:
        """What a work folder keeps of this config."""
        return self._short_text(output)

    def prepare(self, classes: Sequence[str], device: str) -> None:
        """Set what the data and the machine decide."""
        self.set(self.device_key, device)
        self._set_classes(classes)

    @property
    def num_classes(self) -> int | None:
        return next(map(self.get, self._class_count_keys()), None)

    def traceable(self, model: nn.Module) -> nn.Module:
        return self._engine("export").traceable(self.copy(), model)

    @cached_property
    def detector(self) -> DetectorSettings:
        with as_user_error(f"Detectron2 cannot use {self.source}", "fix the config or its options"):
            self.settings()  # so that a config which lacks one of them is refused here
            return report(self)

    @cached_property
    def summary(self) -> Summary:
        from ciou_plugin.detectron2.engine.checkpoints import BY_ENDINGS
        from ciou_plugin.detectron2.engine.data import catalog_classes, catalog_sources
        from ciou_plugin.hosts.checkpoints import path_or_address

        settings, device, weights = self.settings(), self.get(self.device_key) or "cuda", self.get(self.keys.weights)
        val = catalog_sources(settings.test_sets)
        return Summary(
            iou_types=("bbox", "segm") if settings.masks else ("bbox",),
            train=catalog_sources(settings.train_sets),
            val=val[0] if len(val) == 1 else None,
            classes=catalog_classes(settings.test_sets),
            raw_pixels=any(value in RAW_FORMATS for key, value in self.values().items() if IMAGE_FORMAT.search(key)),
            seed=settings.seed if settings.seed >= 0 else None,
            work_dir=None if settings.output_dir in (None, "./output") else Path(settings.output_dir),
            device="cpu" if device.startswith("cuda") and not torch.cuda.is_available() else device,
            versions={"detectron2": detectron2.__version__, "torch": str(torch.__version__)},
            initial_weights=(path_or_address(weights.removesuffix(BY_ENDINGS)),) if weights else (),
        )

    def _set_option(self, key: str, value: Any, parse: bool) -> None:
        with as_user_error(f"The option {key}={value} cannot be applied", "give a value of the type that the key has"):
            if not self._has_key(key):
                fix = did_you_mean(key, self.values(), "check its spelling.")
                raise UserError(f"{self.path.name} has no key {key}: {fix}")
            self._merge(key, value, parse)

    def _set_options(self, options: Options) -> None:
        super()._set_options(options)
        with as_user_error(f"Detectron2 cannot use {self.source}", "fix the config or its options"):
            honour_thresholds(self)

    def _apply(self, swap: Swap) -> list[str]:
        before = self.copy()
        remarks = apply_swap(self, before.detector, swap)
        self.lost_options += tuple(options_for_other_nms(self))
        return [*self.changes_since(before), *remarks]

    def _set_classes(self, classes: Sequence[str]) -> None:
        for key in self._class_count_keys():
            self.set(key, len(classes))

    def _listed_weights(self, path: Path) -> str | None:
        from detectron2 import model_zoo

        with suppress(RuntimeError):  # it lists none
            return model_zoo.get_checkpoint_url(path.relative_to(self.zoo).as_posix())
        return None

    def _show(self, value: Any) -> str:
        return repr(value)

    @abstractmethod
    def get(self, key: str) -> Any: ...

    @abstractmethod
    def _put(self, key: str, value: Any) -> None: ...

    @abstractmethod
    def _has_key(self, key: str) -> bool: ...

    @abstractmethod
    def _merge(self, key: str, value: Any, parse: bool) -> None:
        """Set an option's value, as Detectron2's own tools would."""

    @abstractmethod
    def _class_count_keys(self) -> list[str]:
        """The keys that say how many classes of object there are. The first is one that the model reads."""

    @abstractmethod
    def heads(self) -> Sequence[Head]: ...

    @abstractmethod
    def problems(self) -> Iterator[str]:
        """The settings of ours that the model would ignore."""

    @abstractmethod
    def settings(self) -> Settings: ...

    @abstractmethod
    def rescaled_rates(self, scale: Rescaling) -> dict[str, Any]:
        """The settings of the warm-up and the decay, for a run of another length."""

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    @abstractmethod
    def build_optimizer(self, model: nn.Module) -> tuple[torch.optim.Optimizer, Any]:
        """The optimizer and its learning-rate scheduler."""

    @abstractmethod
    def build_mapper(self, training: bool) -> Any: ...

    @abstractmethod
    def build_train_loader(self, records: list[dict[str, Any]], mapper: Any) -> Iterable[Any]: ...


def derives(component: Any, *bases: type) -> bool:
    return isinstance(component, type) and issubclass(component, bases)


def find_ours(component: Any, pairs: Mapping[type, type]) -> type | None:
    """Of stock classes and ours, the one of ours that `component` derives from, or whose stock class it is."""
    return next((ours for stock, ours in pairs.items() if component is stock or derives(component, ours)), None)
