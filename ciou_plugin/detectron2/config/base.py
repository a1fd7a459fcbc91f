"""What the rest of the adapter needs from a config, in either format."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ciou_plugin.detectron2.config.paths import ZOO
from ciou_plugin.hosts.detector import Limit, Unread
from ciou_plugin.hosts.schedule import Rescaling
from ciou_plugin.ops.options import NMSOptions

Role = Literal["rpn", "roi", "dense"]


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


class Keys(NamedTuple):
    """Where a format of config holds what --weights, --epochs and --batch-size set."""

    weights: str
    batch_size: str
    rate: str
    max_iter: str
    intervals: tuple[str, ...]  # between validations and between checkpoints


class Site(ABC):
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

    @property
    def is_ours(self) -> bool:
        return self.ours is not None and issubclass(self.component, self.ours)


class Config(ABC):
    """A loaded config that remembers what was set in it, so that it can be written as a short file on its base."""

    keys: Keys
    suffixes: tuple[str, ...]
    cfg: Any

    def __init__(self, source: str) -> None:
        self.source = source
        self.edits: dict[str, Any] = {}
        self.changes: list[str] = []
        self.lost_options: list[str] = []

    @abstractmethod
    def get(self, key: str) -> Any: ...

    @abstractmethod
    def _put(self, key: str, value: Any) -> None: ...

    def _show(self, value: Any) -> str:
        return repr(value)

    def set(self, key: str, value: Any) -> None:
        before = self._show(self.get(key))
        if before != self._show(value):
            self._put(key, value)
            self.edits[key] = value
            earlier = next((line for line in self.changes if line.startswith(f"{key}: ")), None)
            if earlier:  # a key that is set twice gets one line
                self.changes.remove(earlier)
                before = earlier.removeprefix(f"{key}: ").rpartition(" -> ")[0]
            if before != self._show(value):
                self.changes.append(f"{key}: {before} -> {self._show(value)}")

    def base_as_seen_from(self, output: Path) -> str:
        """A relative path within the working directory, so that a project can be moved whole."""
        if self.source.startswith(ZOO):
            return self.source
        base, folder = Path(self.source).resolve(), output.resolve().parent
        together = base.is_relative_to(folder) or all(path.is_relative_to(Path.cwd()) for path in (base, folder))
        return os.path.relpath(base, folder) if together else str(base)

    @abstractmethod
    def apply_option(self, key: str, text: str) -> None:
        """Set a key from the command line's text."""

    @abstractmethod
    def sites(self) -> list[Site]: ...

    @abstractmethod
    def unread(self) -> Iterator[Unread]:
        """The settings of ours that the model would ignore."""

    @abstractmethod
    def settings(self) -> Settings: ...

    @abstractmethod
    def values(self) -> dict[str, str]:
        """Each setting by its dotted key, as Python source."""

    def lines(self) -> list[str]:
        return [f"{key} = {value}" for key, value in sorted(self.values().items())]

    @abstractmethod
    def short_text(self, output: Path) -> str:
        """The edits on top of the source, as a config file that will lie at `output`."""

    def saved_text(self, output: Path) -> str:
        """What a work folder keeps of this config."""
        return self.short_text(output)

    @abstractmethod
    def prepare(self, num_classes: int, device: torch.device) -> None:
        """Set what the data and the machine decide."""

    @abstractmethod
    def set_class_count(self, num_classes: int) -> None: ...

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
