"""A training run as a host sees it: what to train, and where to report losses and have the model scored."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import Detections, IouType, PixelRange
from ciou_plugin.errors import Diverged
from ciou_plugin.evaluation.metrics import Scores, evaluate
from ciou_plugin.evaluation.results import collect
from ciou_plugin.files import read_stored, write_stored
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.predictor import Predictor
from ciou_plugin.progress import ShowProgress, note

HISTORY = "history.json"  # "steps" with their losses, and "validations" like {"iteration": 9, "bbox": {...}}
# In these COCO files image paths are absolute, and category ids 1, 2, ... follow the model's classes.
CLEAN_TRAIN, CLEAN_VAL = "clean_data/train.json", "clean_data/val.json"
LASTING = 20  # iterations in a row with no finite loss, after which it is no passing overflow of mixed precision
LOG_ENTRIES = 100  # into which a run's steps are gathered for history.json


@dataclass(eq=False)
class Training:
    """The work folder is already this run's own, and holds the clean data. Every process calls it alike."""

    work_dir: Path
    train_set: Dataset
    val_set: Dataset
    classes: tuple[str, ...]
    seed: int  # fixes the initial weights, the data order and the augmentation
    device: str
    detect: Callable[[Predictor, Dataset], Sequence[Detections]]
    show: ShowProgress
    resume: bool = False  # from `checkpoints.find_last`, or from the start if there is none
    amp: bool = False  # the host sets it too, where its config asks for mixed precision
    save_best: bool = False  # also keep the checkpoint with the highest box AP
    tensorboard: bool = False
    pixel_range: PixelRange | None = None  # with which deep images were converted. Checkpoints store it

    def __post_init__(self) -> None:
        self.history = {"steps": [], **distributed.on_first(lambda: read_stored(self.work_dir / HISTORY))}
        self._steps = self._in_a_row = self.skipped = 0
        self._clock = time.perf_counter()
        self._recent: list[dict[str, float]] = []  # the steps since the last entry of the history
        self.final_detections: Sequence[Detections] | None = None

    def has_only_polygons(self) -> bool:
        """Crowds aside, which are never trained on. Masks are held as JSON, in which polygons are a list."""
        pairs = zip(self.train_set.objects.masks or (), self.train_set.objects.crowd, strict=False)
        return all(crowd or memoryview(mask)[:1] == b"[" for mask, crowd in pairs)

    def check(self, predictor: Predictor) -> None:
        """Before the first iteration: refuse a test pipeline that would fail on the thinnest image."""
        sizes = self.val_set.sizes
        predictor.checked_input(self.val_set.images[(sizes.min(1) / sizes.max(1)).argmin()])

    def step(self, iteration: int, total: int, losses: Mapping[str, float], model: Any) -> bool:
        """After each iteration, counted from 1, and before its checkpoint. Returns whether all losses are finite.

        Raises Diverged if not: at once, or only if it lasts under mixed precision, which skips such an update.
        """
        mine = [name for name, value in losses.items() if not math.isfinite(value)]
        broken = sorted({name for names in distributed.gather(mine) for name in names})
        self._steps += 1
        self._in_a_row = self._in_a_row + 1 if broken else 0
        never_finite = iteration == total and self._in_a_row == self._steps
        if broken and (not self.amp or self._in_a_row >= LASTING or never_finite):
            raise Diverged(self.why_stopped(iteration, ", ".join(broken), updates=iteration - self._in_a_row))
        loss = losses.get("loss", sum(losses.values()))
        self.show(iteration, total, f"loss {loss:.3f}")
        before, self._clock = self._clock, time.perf_counter()
        if broken:
            self.skipped += 1
            _reset_overflowed_statistics(model)
        else:
            self._recent.append({"loss": loss, **losses, "seconds": self._clock - before})
        if iteration % math.ceil(total / LOG_ENTRIES) == 0 and (steps := self._recent):
            means = {name: fmean(each.get(name, 0) for each in steps) for name in steps[-1] if "loss" in name}
            self._add("steps", iteration, means | {"seconds": median(each["seconds"] for each in steps)})
            steps.clear()
        return not broken

    def why_stopped(self, iteration: int, broken: str, updates: int) -> str:
        overflow = "mixed precision may overflow for good, so try without `amp`; or " if self.amp else ""
        cause = "the learning rate is likely too high for this batch size, so lower it or clip the gradients"
        if not updates:
            cause = "no weight has been updated yet, so check the initial weights, the loss weights and the images"
        return f"Training stopped at iteration {iteration}, where {broken} became NaN or infinite: {overflow}{cause}."

    def validate(self, iteration: int, predictor: Predictor, final: bool = False) -> Mapping[IouType, Scores]:
        """Score the model as it stands.

        `final` promises that a test of the final checkpoint would give these detections, which saves that pass.
        """
        detections = self.detect(predictor, self.val_set)
        self.final_detections = detections if final else None
        results = collect(self.val_set, detections)
        scores = {iou_type: evaluate(results, iou_type) for iou_type in predictor.iou_types}
        self._add("validations", iteration, {iou_type: each.summary for iou_type, each in scores.items()})
        distributed.on_first(self.save_history)
        shown = [
            f"{iou_type}/{name} {100 * (each.summary[name] or 0):.1f}"
            for iou_type, each in scores.items()
            for name in ("AP", "AR100")
        ]
        note(f"Iteration {iteration}: {', '.join(shown)}")
        return scores

    def earlier_best(self) -> dict[str, Any] | None:
        """The validation with the run's highest box AP, unless that is the latest."""
        validations = self.history["validations"]
        best = max(validations, key=lambda entry: entry["bbox"]["AP"] or 0, default=None)
        return best if best and best is not validations[-1] else None

    def save_history(self) -> None:
        write_stored(self.work_dir / HISTORY, self.history)

    def _add(self, key: str, iteration: int, values: Mapping[Any, Any]) -> None:
        """After a resume, later entries are of the steps that were lost."""
        earlier = [entry for entry in self.history[key] if entry["iteration"] < iteration]
        self.history[key] = [*earlier, {"iteration": iteration, **values}]


def _reset_overflowed_statistics(model: Any) -> None:
    """Batch norm has averaged the overflow of a skipped step in, and would give NaN in tests."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            start = float(name.endswith("running_var"))
            buffer.nan_to_num_(start, start, start)
