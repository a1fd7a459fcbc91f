"""The one protocol through which commands and experiments reach a host.

Each adapter has a module `host` with the four functions of `Host`. Reading data, scoring, progress, sharing images
between processes and saving results all happen outside the adapters, once for both.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np

    from ciou_plugin.data.records import Detections, Image, IouType, Source
    from ciou_plugin.ops.options import NMSOptions

LossName = Literal["ciou", "ciou-ungated", "diou", "giou", "iou"]


@dataclass(frozen=True)
class Swap:
    """What to change in a config. None leaves that part as the config has it."""

    loss: LossName | None = None  # "giou" is the host's own GIoU, the baseline; the others are ours
    loss_weight: float | None = None  # None keeps an IoU loss's weight, and takes a published one in place of L1's
    nms: NMSOptions | Literal["stock"] | None = None  # "stock" is the host's, as it was before ours went in


@dataclass(frozen=True)
class Job:
    """A config, with the changes that the command line asks for: `options` first, then `swap`."""

    config: str  # a path, or a name in the host's model zoo: mmdet::..., detectron2::...
    options: tuple[str, ...] = ()  # KEY=VALUE
    swap: Swap = Swap()
    tta: bool = False  # predict with the config's test-time augmentation


@dataclass(frozen=True)
class Description:
    """What a job's config says, found without building its model."""

    text: str  # the whole config, resolved: equal for equal jobs
    iou_types: tuple[IouType, ...]
    train: Source | None  # the config's own data, where that is one COCO file
    val: Source | None
    classes: tuple[str, ...] | None  # where the config names the classes of its own data, in label order
    seed: int | None
    work_dir: Path | None  # where the config sets one
    nms_threshold: float | None  # the IoU threshold of the host's own final NMS; None where there is no NMS
    score_threshold: float | None  # the score that a box needs to enter it
    versions: Mapping[str, str]  # of the host's packages
    test: Source | None = None  # where the config tests on other data than it validates on
    trains_on_masks: bool = False  # though it may predict none, as with copy-and-paste augmentation
    changes: Sequence[str] = ()  # what the job's swap changed, what it could not, and settings that go unused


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

    def step(self, iteration: int, total: int, losses: Mapping[str, float]) -> None:
        """After each iteration, counted from 1, and before any checkpoint of it. Raises on a non-finite loss."""

    def validate(self, iteration: int, detector: Detector) -> Mapping[str, float]:
        """Score the model as it stands, at the config's interval. Returns values named like "bbox/AP"."""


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
    polygons: bool = True  # False where some masks to train on are run-length encodings


class Host(Protocol):
    def describe(self, job: Job) -> Description: ...

    def adapt(self, job: Job, output: Path, strict: bool = False) -> list[str]:
        """Write the job as a short config on top of `job.config`. Returns what changed and what could not.

        If `strict`, it refuses an option that the swap would replace.
        """

    def train(self, job: Job, training: Training) -> Path:
        """Returns the final checkpoint. Checkpoints are written whole or not at all, and hold their class names."""

    def load(self, job: Job, checkpoint: Path, classes: Sequence[str] | None) -> Detector:
        """The checkpoint's own class names come first, then the config's if they include `classes`, then `classes`.

        Raises UserError where the weights do not fit the model.
        """
