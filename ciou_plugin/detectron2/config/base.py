"""What the rest of the adapter needs from a config, in either format."""

from __future__ import annotations

import builtins
import difflib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import detectron2
import torch
from torch import nn

from ciou_plugin.detectron2.config.paths import ZOO, ZOO_FOLDER, config_path
from ciou_plugin.detectron2.config.report import report
from ciou_plugin.detectron2.config.swap import apply_swap, honour_thresholds, options_for_other_nms
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts import recipes
from ciou_plugin.hosts.config import Config, Options, Summary
from ciou_plugin.hosts.detector import DetectorSettings, Limit, Unread
from ciou_plugin.hosts.schedule import Rescaling
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.ops.options import NMSOptions

if TYPE_CHECKING:
    from ciou_plugin.hosts.predictor import Predictor
    from ciou_plugin.hosts.protocol import Training

Role = Literal["rpn", "roi", "dense"]
IMAGE_FORMAT = re.compile(r"^INPUT\.FORMAT$|mapper\.image_format$")
RAW_FORMATS = ("None", "'RGBA'", "'RGBX'", "'CMYK'", "'I'", "'I;16'", "'F'")  # which 8-bit RGB cannot give
NOT_FOR_TRAINING = re.compile(
    r"MODEL\.CIOU\.NMS\.|MODEL\.\S*_TEST |TEST\.(AUG|DETECTIONS)"  # of a YAML config, and then of a LazyConfig
    r"|model\.(\S*\.)?(nms[. ]|test_\w+ |max_detections_per_image )"
)


@dataclass(frozen=True)
class Settings:
    """The plain values that both formats of config hold, under keys of their own."""

    architecture: Any  # the model's class
    masks: bool
    keypoints: bool
    needs_proposals: bool
    num_classes: int | None
    train_sets: Sequence[str]  # names in Detectron2's catalog
    test_sets: Sequence[str]
    seed: int
    output_dir: str
    device: str
    weights: str
    optimizer: str  # its class's name
    batch_size: int
    workers: int
    filter_empty: bool
    max_iter: int
    eval_period: int
    log_period: int
    checkpointing: Mapping[str, Any]  # for PeriodicCheckpointer
    ddp: Mapping[str, Any]  # for create_ddp_model
    amp: bool
    cudnn_benchmark: bool
    tta: bool = False
    precise_bn_iters: int = 0
    draws_pictures: bool = False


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
        """A name, or else a relative path within the working directory, so that a project can be moved whole."""
        if recipes.name_of(self.path):
            return recipes.PREFIX + self.path.stem
        if self.source.startswith(ZOO):
            return self.source
        base, folder = self.path.resolve(), output.resolve().parent
        together = base.is_relative_to(folder) or all(path.is_relative_to(Path.cwd()) for path in (base, folder))
        return os.path.relpath(base, folder) if together else str(base)

    def written_values(self) -> dict[str, Any]:
        """The edits, and all that our classes read, which a later recipe must not change."""
        keys = [key for head in self.heads() if head.is_ours for key in head.own_keys()]
        return self.edits | {key: self.get(key) for key in keys}

    def saved_text(self, output: Path) -> str:
        """What a work folder keeps of this config."""
        return self._short_text(output)

    def training_lines(self, text: str) -> builtins.set[str]:
        return {line for line in text.splitlines() if not NOT_FOR_TRAINING.match(line)}

    def checkpoint_classes(self, checkpoint: Path) -> tuple[str, ...]:
        from ciou_plugin.detectron2.engine.checkpoints import Checkpoint

        return Checkpoint(checkpoint).classes

    def load(self, checkpoint: Path, classes: Sequence[str] | None, device: str) -> Predictor:
        from ciou_plugin.detectron2.engine import predict

        return predict.load(self.copy(), checkpoint, classes, device)

    def train(self, training: Training) -> Path:
        from ciou_plugin.detectron2.engine import train

        return train.train(self.copy(), training)

    def traceable(self, model: nn.Module) -> nn.Module:
        from ciou_plugin.detectron2.engine import export

        return export.traceable(self.copy(), model)

    def _report(self) -> DetectorSettings:
        with as_user_error(f"Detectron2 cannot use {self.source}", "fix the config or its options"):
            self.settings()
            return report(self)

    def _summarise(self) -> Summary:
        from ciou_plugin.detectron2.engine.checkpoints import BY_ENDINGS
        from ciou_plugin.detectron2.engine.data import catalog_classes, catalog_sources
        from ciou_plugin.hosts.checkpoints import path_or_address

        settings = self.settings()
        val, lacks_gpu = catalog_sources(settings.test_sets), not torch.cuda.is_available()
        return Summary(
            iou_types=("bbox", "segm") if settings.masks else ("bbox",),
            train=catalog_sources(settings.train_sets),
            val=val[0] if len(val) == 1 else None,
            classes=catalog_classes(settings.test_sets),
            raw_pixels=any(value in RAW_FORMATS for key, value in self.values().items() if IMAGE_FORMAT.search(key)),
            seed=settings.seed if settings.seed >= 0 else None,
            work_dir=None if settings.output_dir == "./output" else Path(settings.output_dir),
            device="cpu" if settings.device.startswith("cuda") and lacks_gpu else settings.device,
            versions={"detectron2": detectron2.__version__, "torch": str(torch.__version__)},
            initial_weights=(path_or_address(settings.weights.removesuffix(BY_ENDINGS)),) if settings.weights else (),
        )

    def _set_option(self, key: str, value: Any, parse: bool) -> None:
        with as_user_error(f"The option {key}={value} cannot be applied", "give a value of the type that the key has"):
            if not self._has_key(key := re.sub(r"\[(\d+)\]", r".\1", key)):
                keys = {name.lower(): name for name in self.values()}
                close = difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0.75)
                fix = f"did you mean {keys[close[0]]}?" if close else "check its spelling."
                raise UserError(f"{self.path.name} has no key {key}: {fix}")
            self._merge(key, self._parse(key, value) if parse else value)

    def _set_options(self, options: Options) -> None:
        super()._set_options(options)
        with as_user_error(f"Detectron2 cannot use {self.source}", "fix the config or its options"):
            honour_thresholds(self)

    def _apply(self, swap: Swap) -> list[str]:
        before = self.copy()
        remarks = apply_swap(self, before.detector, swap)
        self.lost_options += tuple(options_for_other_nms(self))
        return [*self.changes_since(before), *remarks]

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
    def _parse(self, key: str, text: str) -> Any: ...

    @abstractmethod
    def _merge(self, key: str, value: Any) -> None:
        """Set an option's value, as Detectron2's own tools would."""

    @abstractmethod
    def heads(self) -> list[Head]: ...

    @abstractmethod
    def unread(self) -> Iterator[Unread]:
        """The settings of ours that the model would ignore."""

    @abstractmethod
    def settings(self) -> Settings: ...

    @abstractmethod
    def prepare(self, classes: Sequence[str], device: str) -> None:
        """Set what the data and the machine decide."""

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
