"""Watching a training run: progress, non-finite losses, and AP over time."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.engine.scoring import detect_all, score
from ciou_plugin.engine.workdir import HISTORY
from ciou_plugin.errors import Diverged
from ciou_plugin.evaluation.metrics import Scores
from ciou_plugin.evaluation.results import collect
from ciou_plugin.files import read_stored, write_stored
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.predictor import Predictor
from ciou_plugin.progress import ShowProgress, note

LASTING = 20  # iterations in a row with no finite loss, after which it is no passing overflow of mixed precision
LOG_ENTRIES = 100  # into which a run's steps are gathered for history.json


def read_history(work_dir: Path) -> list[dict[str, Any]]:
    """A run's validations, in order, each like {"iteration": 100, "bbox": {"AP": ...}, "segm": ...}."""
    return read_stored(work_dir / HISTORY)["validations"]


@dataclass(eq=False)
class TrainingMonitor:
    """The `Monitor` of the host protocol."""

    work_dir: Path
    val: Dataset
    iou_types: Sequence[IouType]
    show: ShowProgress
    max_dets: int | None = None

    def __post_init__(self) -> None:
        self._steps = self._in_a_row = self.skipped = 0
        self._clock = time.perf_counter()
        self._recent: list[dict[str, float]] = []  # the steps since the last entry of the log
        self._log: list[dict[str, float]] = []
        self.final_detections: Sequence[Detections] | None = None

    def step(self, iteration: int, total: int, losses: Mapping[str, float], mixed_precision: bool = False) -> bool:
        mine = [name for name, value in losses.items() if not math.isfinite(value)]
        broken = sorted({name for names in distributed.gather(mine) for name in names})
        self._steps += 1
        self._in_a_row = self._in_a_row + 1 if broken else 0
        never_finite = iteration == total and self._in_a_row == self._steps
        if broken and (not mixed_precision or self._in_a_row >= LASTING or never_finite):
            raise Diverged(
                f"Training stopped at iteration {iteration}, where {', '.join(broken)} became NaN or infinite: "
                f"{_likely_cause(iteration - self._in_a_row, mixed_precision)}."
            )
        self.skipped += bool(broken)
        loss = losses.get("loss", sum(losses.values()))
        self.show(iteration, total, f"loss {loss:.3f}")
        before, self._clock = self._clock, time.perf_counter()
        if not broken:
            self._recent.append({"loss": loss, **losses, "seconds": self._clock - before})
        if iteration % math.ceil(total / LOG_ENTRIES) == 0 and (steps := self._recent):
            means = {name: fmean(each.get(name, 0) for each in steps) for name in steps[-1] if "loss" in name}
            self._log.append({"iteration": iteration, **means, "seconds": median(each["seconds"] for each in steps)})
            steps.clear()
        return not broken

    def validate(self, iteration: int, predictor: Predictor, final: bool = False) -> Mapping[IouType, Scores]:
        detections = detect_all(predictor, self.val)
        self.final_detections = detections if final else None
        scores = score(collect(self.val, detections), self.iou_types, self.max_dets)
        metrics: dict[str, Any] = {iou_type: each.summary for iou_type, each in scores.items()}
        distributed.on_first(lambda: self._record({"iteration": iteration, **metrics}))
        shown = [
            f"{iou_type}/{name} {100 * (summary[name] or 0):.1f}"
            for iou_type, summary in metrics.items()
            for name in ("AP", "AR100")
        ]
        note(f"Iteration {iteration}: {', '.join(shown)}")
        return scores

    def check(self, predictor: Predictor) -> None:
        predictor.checked_input(self.val.images[(self.val.sizes.min(1) / self.val.sizes.max(1)).argmin()])

    def is_best(self, iteration: int) -> bool:
        return max(read_history(self.work_dir), key=lambda entry: entry["bbox"]["AP"] or 0)["iteration"] == iteration

    def draw(self) -> None:
        """The picture of the run so far."""
        from ciou_plugin.reporting.plots import training

        training(self.work_dir / "training.png", **self._record())

    def _record(self, *validations: Mapping[str, Any]) -> dict[str, Any]:
        stored, history = read_stored(self.work_dir / HISTORY), {}
        for key, new in (("validations", list(validations)), ("steps", self._log)):
            start = new[0]["iteration"] if new else math.inf  # after a resume, later entries are of the lost steps
            history[key] = [entry for entry in stored.get(key, ()) if entry["iteration"] < start] + new
        write_stored(self.work_dir / HISTORY, history)
        return history


def _likely_cause(updates: int, mixed_precision: bool) -> str:
    overflow = "mixed precision may overflow for good, so try without `amp`; or " if mixed_precision else ""
    if updates:
        return f"{overflow}the learning rate is likely too high for this batch size, so lower it or clip the gradients"
    return f"{overflow}no weight has been updated yet, so check the initial weights, the loss weights and the images"
