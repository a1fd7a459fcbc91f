"""A detector's output under any NMS settings, from the candidates that it gave once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import Detections
from ciou_plugin.evaluation.metrics import Scores, evaluate
from ciou_plugin.evaluation.results import Results, collect
from ciou_plugin.hosts.config import SoftNmsFunction
from ciou_plugin.hosts.predictor import Candidates
from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import NMSOptions, plain_nms


@dataclass(frozen=True)
class SoftNms:
    """Settings of the host's own Soft-NMS."""

    method: str
    iou_threshold: float = 0.3
    sigma: float = 0.5

    def in_effect(self) -> dict[str, Any]:
        unused = "iou_threshold" if self.method == "gaussian" else "sigma"
        return {name: value for name, value in vars(self).items() if name != unused}


Setting = NMSOptions | SoftNms


@dataclass
class Replay:
    """Every setting gets the same score threshold, the same cap and the same `limits`."""

    dataset: Dataset
    candidates: Sequence[Candidates]
    labels: np.ndarray  # the data set's label for each of the detector's, or -1
    score_threshold: float | None = None
    cap: int | None = None  # the detector's
    soft_nms: SoftNmsFunction | None = None
    limits: dict[str, Any] = field(default_factory=dict)  # our NMS's own cap, cuts and `class_agnostic`

    def __post_init__(self) -> None:
        self._inputs = [[torch.from_numpy(part).contiguous() for part in each[:3]] for each in self.candidates]

    def limited(self, setting: Setting) -> NMSOptions:
        """The setting as a config would hold it. For Soft-NMS, an NMS that drops nothing but applies the limits."""
        return replace(setting if isinstance(setting, NMSOptions) else plain_nms(1), **self.limits)

    def results(self, settings: Setting | Sequence[Setting]) -> Results:
        """The detections with one setting, or with one for each image."""
        each = settings if isinstance(settings, Sequence) else [settings] * len(self._inputs)
        options = {setting: self.limited(setting).for_detector(self.score_threshold, self.cap) for setting in set(each)}
        return collect(self.dataset, [self._detect(at, setting, options[setting]) for at, setting in enumerate(each)])

    def score(self, results: Results, cuts: np.ndarray | None = None) -> Scores:
        """Of boxes. `cuts` are as `best_cuts` gives them, with the shared one last."""
        return evaluate(results, "bbox", score_threshold=None if cuts is None else cuts[:-1])

    def _detect(self, image: int, setting: Setting, options: NMSOptions) -> Detections:
        (boxes, scores, labels), host = self._inputs[image], self.candidates[image]
        if isinstance(setting, SoftNms) and self.soft_nms and len(scores):
            threshold, groups = self.score_threshold or 0.0, labels * (not options.class_agnostic)
            lowest = min(threshold, float(scores.min()))
            final, keep = self.soft_nms(boxes, scores, groups, **vars(setting), min_score=lowest)
            stays = (final > threshold) | (final >= scores[keep])  # as in ours, only decayed boxes are cut
            boxes, scores, labels = boxes[keep[stays]], final[stays], labels[keep[stays]]
        kept, final_scores, rows = map(Tensor.numpy, suppress(boxes, scores, labels, options))
        kept, classes = kept * np.array(host.scale * 2, np.float32), self.labels[labels.numpy()[rows]]
        wanted = classes >= 0
        if host.clip:
            kept = kept.clip(0, np.tile(self.dataset.sizes[image], 2))
            wanted &= (kept[:, 2:] > kept[:, :2]).all(axis=1)
        return Detections(kept, final_scores, classes).select(wanted)
