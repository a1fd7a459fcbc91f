"""Watching a training run: progress, non-finite losses, and AP over time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import IouType
from ciou_plugin.engine.scoring import detect_all, score, summaries
from ciou_plugin.engine.workdir import HISTORY
from ciou_plugin.errors import Diverged
from ciou_plugin.evaluation.results import collect
from ciou_plugin.files import read_stored, write_stored
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.protocol import Detector
from ciou_plugin.progress import Bar, note


def read_history(work_dir: Path) -> list[dict[str, Any]]:
    """A run's validations, in order, each like {"iteration": 100, "bbox": {"AP": ...}, "segm": ...}."""
    return read_stored(work_dir / HISTORY)["validations"]


class TrainingMonitor:
    """The `Monitor` of the host protocol."""

    def __init__(
        self, work_dir: Path, val: Dataset, iou_types: Sequence[IouType], bar: Bar, amp: bool, max_dets: int | None
    ) -> None:
        self._work_dir, self._val, self._iou_types, self._bar, self._amp = work_dir, val, iou_types, bar, amp
        self._max_dets = max_dets

    def step(self, iteration: int, total: int, losses: Mapping[str, float]) -> None:
        mine = [name for name, value in losses.items() if not math.isfinite(value)]
        if broken := sorted({name for names in distributed.gather(mine) for name in names}):
            raise Diverged(
                f"Training stopped at iteration {iteration}, where {', '.join(broken)} became NaN or infinite: "
                f"{self._likely_cause(iteration)}."
            )
        self._bar.update(iteration, total, f"loss {losses.get('loss', sum(losses.values())):.3f}")

    def _likely_cause(self, iteration: int) -> str:
        if iteration == 1:
            return "no weight has been updated yet, so check the initial weights, the loss weights and the images"
        overflow = "mixed precision may have overflowed, so try without --amp; or " if self._amp else ""
        return f"{overflow}the learning rate is likely too high for this batch size, so lower it or clip the gradients"

    def validate(self, iteration: int, detector: Detector) -> Mapping[str, float]:
        results = collect(self._val, detect_all(detector, self._val))
        metrics = summaries(score(self._val, results, self._iou_types, self._max_dets))
        distributed.on_first(lambda: self._record(iteration, metrics))
        flat = {f"{kind}/{name}": value for kind, values in metrics.items() for name, value in values.items()}
        flat = {name: value for name, value in flat.items() if value is not None}
        shown = [f"{name} {100 * value:.1f}" for name, value in flat.items() if name.endswith(("/AP", "/AR100"))]
        note(f"Iteration {iteration}: {', '.join(shown)}")
        return flat

    def _record(self, iteration: int, metrics: Mapping[str, Any]) -> None:
        earlier = [entry for entry in read_history(self._work_dir) if entry["iteration"] < iteration]  # after a resume
        write_stored(self._work_dir / HISTORY, {"validations": [*earlier, {"iteration": iteration, **metrics}]})
