"""The one protocol through which commands and experiments reach a host.

Each adapter has a module `host` with the functions of `Host`. Reading data, scoring, progress, sharing images
between processes and saving results all happen outside the adapters, once for both.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ciou_plugin.hosts.swap import Swap

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor
    from torch.nn import Module

    from ciou_plugin.data.records import Detections, Image, IouType, Source
    from ciou_plugin.evaluation.metrics import Scores
    from ciou_plugin.hosts.detector import DetectorSettings


@dataclass(frozen=True)
class Job:
    """A config, with the changes that the command line asks for: `options` first, then `swap`."""

    config: str  # a path, or a name in the host's model zoo: mmdet::..., detectron2::...
    options: tuple[str, ...] = ()  # KEY=VALUE
    swap: Swap = field(default_factory=Swap)
    tta: bool = False  # predict with the config's test-time augmentation
    max_dets: int | None = None  # how many detections count in an image; None follows the data
    weights: Path | None = None  # to start training from, in place of the config's
    epochs: int | None = None  # passes over the training images, to which the whole schedule is rescaled
    batch_size: int | None = None  # of all processes together

    @property
    def option_keys(self) -> list[str]:
        return [option.partition("=")[0] for option in self.options]

    def swapped(self, **changes: Any) -> Job:
        """The job with these fields of its swap changed."""
        return replace(self, swap=replace(self.swap, **changes))


@dataclass(frozen=True)
class Description:
    """What a job's config says, found without building its model."""

    text: str  # the whole config, resolved: equal for equal jobs
    values: Mapping[str, Any]  # the settings that `text` is made from, by their dotted keys
    iou_types: tuple[IouType, ...]
    train: tuple[Source, ...]  # the config's own data, where those are COCO files
    val: Source | None
    classes: tuple[str, ...] | None  # where the config names the classes of its own data, in label order
    seed: int | None
    work_dir: Path | None  # where the config sets one
    detector: DetectorSettings  # after the job's options and swap
    device: str  # as torch names it: where the host will run the model
    versions: Mapping[str, str]  # of the host's packages
    test: Source | None = None  # where the config tests on other data than it validates on
    imports: tuple[str, ...] = ()  # the modules that the config asks for by name
    initial_weights: tuple[Path | str, ...] = ()  # all that training starts from: a Path for a file, else its address
    trains_on_masks: bool = False  # though it may predict none, as with copy-and-paste augmentation
    changes: Sequence[str] = ()  # what the job's swap changed, what it could not, and settings that go unused
    lost_options: Sequence[str] = ()  # the keys of the job's options that its swap replaced


class Candidates(NamedTuple):
    """One image's boxes as they enter the final NMS, and what the host does with those that come out."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    max_num: int | None = None  # how many are kept
    scale: tuple[float, float] = (1.0, 1.0)  # then x and y are multiplied by these
    clip: bool = False  # then boxes are clipped to the image, and empty ones dropped


class Detector(Protocol):
    """A model with its weights. It yields one item for each image, in order, and knows of no other process."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that its labels stand for."""

    def predict(self, images: Sequence[Image]) -> Iterator[Detections]: ...

    def candidates(self, images: Sequence[Image]) -> Iterator[Candidates]:
        """Raises UserError where the detections do not follow from one final NMS."""


class Monitor(Protocol):
    """What a host reports to while it trains. Every process calls it alike."""

    def step(self, iteration: int, total: int, losses: Mapping[str, float], mixed_precision: bool = False) -> bool:
        """After each iteration, counted from 1, and before any checkpoint of it. Returns whether all losses are finite.

        Raises Diverged if not: at once, or only if it lasts under `mixed_precision`, which skips such an update.
        """

    def validate(self, iteration: int, detector: Detector, final: bool = False) -> Mapping[IouType, Scores]:
        """Score the model as it stands, at the config's interval.

        `final` promises that a test of the final checkpoint would give these very detections, which saves that pass.
        """

    def is_best(self, iteration: int) -> bool:
        """Whether the validation at this iteration has the run's highest box AP so far."""


@dataclass(frozen=True)
class Training:
    """One training run. The work folder is already this run's own, and any process group has been started."""

    work_dir: Path
    train: Path  # clean COCO files: absolute image paths, and category ids 1, 2, ... in the order of `classes`
    val: Path
    classes: tuple[str, ...]
    seed: int  # fixes the initial weights, the data order and the augmentation
    monitor: Monitor
    resume: bool = False  # from `checkpoints.find_last`, or from the start if there is none
    amp: bool = False
    save_best: bool = False  # also keep the checkpoint with the highest box AP
    tensorboard: bool = False
    polygons: bool = True  # False where some masks to train on are run-length encodings
    images: Sequence[Image] = ()  # of both splits, so that the host can be made to read them rightly


class SoftNmsFunction(Protocol):
    def __call__(self, boxes: Tensor, scores: Tensor, labels: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
        """The new scores, falling, and their indices. The settings are those of mmcv's `soft_nms`."""


class Host(Protocol):
    soft_nms: SoftNmsFunction | None  # the baseline for our NMS, where the host has one

    def describe(self, job: Job) -> Description: ...

    def training_lines(self, text: str) -> set[str]:
        """Those lines of a description's text that bear on training. It may be an earlier release's."""

    def zoo_weights(self, config: str) -> str | None:
        """The address of the weights that the model zoo lists for this config, or for the stock one it builds on."""

    def checkpoint_classes(self, checkpoint: Path) -> tuple[str, ...]:
        """The names that it stores, if any."""

    def suffixes(self, config: str) -> tuple[str, ...]:
        """Those that a config which builds on this one can have. It reads the config and its bases afresh."""

    def adapt(self, job: Job, output: Path, classes: Sequence[str] | None = None) -> list[str]:
        """Write the job as a short config on top of `job.config`, for `classes` if given.

        Returns what changed and what could not.
        """

    def train(self, job: Job, training: Training) -> Path:
        """Returns the final checkpoint. Checkpoints are written whole or not at all, and hold their class names."""

    def load(self, job: Job, checkpoint: Path, classes: Sequence[str] | None) -> Detector:
        """The checkpoint's own class names come first, then the config's if they include `classes`, then `classes`.

        Raises UserError where the weights do not fit the model.
        """

    def traceable(self, job: Job, detector: Detector) -> Module:
        """A detector from `load` as one module for tracing: from H x W x 3 RGB bytes to boxes, scores, labels and any
        masks. Moves it to the CPU. Raises UserError where it cannot be exported.
        """
