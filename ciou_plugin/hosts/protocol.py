"""What passes between the adapters and the code that drives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch.nn import Module

    from ciou_plugin.data.records import Image, IouType, PixelRange
    from ciou_plugin.evaluation.metrics import Scores
    from ciou_plugin.hosts.predictor import Predictor


class Monitor(Protocol):
    """What a host reports to while it trains. Every process calls it alike."""

    def step(self, iteration: int, total: int, losses: Mapping[str, float], mixed_precision: bool = False) -> bool:
        """After each iteration, counted from 1, and before any checkpoint of it. Returns whether all losses are finite.

        Raises Diverged if not: at once, or only if it lasts under `mixed_precision`, which skips such an
        update. The host then calls `reset_overflowed_statistics`.
        """

    def validate(self, iteration: int, predictor: Predictor, final: bool = False) -> Mapping[IouType, Scores]:
        """Score the model as it stands, at the config's interval.

        `final` promises that a test of the final checkpoint would give these very detections, which saves that pass.
        """

    def check(self, predictor: Predictor) -> None:
        """Before the first iteration: refuse a test pipeline that would fail at the first validation."""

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
    device: str
    monitor: Monitor
    resume: bool = False  # from `checkpoints.find_last`, or from the start if there is none
    amp: bool = False
    save_best: bool = False  # also keep the checkpoint with the highest box AP
    tensorboard: bool = False
    polygons: bool = True  # False where some masks to train on are run-length encodings
    images: Sequence[Image] = ()  # of both splits, so that the host can be made to read them rightly
    pixel_range: PixelRange | None = None  # with which deep images were converted. Checkpoints store it


# From boxes, scores, labels and the settings of mmcv's `soft_nms` to the new scores, falling, and their indices.
SoftNmsFunction = Callable[..., tuple[Any, Any]]


def reset_overflowed_statistics(model: Module) -> None:
    """After a step that mixed precision skips. Batch norm has averaged the overflow in, and would give NaN in tests."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            start = float(name.endswith("running_var"))
            buffer.nan_to_num_(start, start, start)
