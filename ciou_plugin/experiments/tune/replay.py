"""A detector's output under any NMS settings, from the candidates that it gave once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import Detections, IouType
from ciou_plugin.evaluation.metrics import Scores, evaluate
from ciou_plugin.evaluation.results import Results, collect
from ciou_plugin.hosts.protocol import Candidates, SoftNmsFunction
from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import NMSOptions


@dataclass(frozen=True)
class SoftNms:
    """Settings of the host's own Soft-NMS."""

    method: str
    iou_threshold: float = 0.3
    sigma: float = 0.5

    def changed(self) -> dict[str, Any]:
        unused = "iou_threshold" if self.method == "gaussian" else "sigma"
        return {name: value for name, value in asdict(self).items() if name != unused}


Setting = NMSOptions | SoftNms


class Replay:
    """Every setting gets the same score threshold, the same cap and the same cut at `min_score`."""

    def __init__(
        self,
        dataset: Dataset,
        candidates: Sequence[Candidates],
        labels: np.ndarray,
        score_threshold: float | None = None,
        *,
        max_num: int | None = None,
        min_score: float | None = None,
        soft_nms: SoftNmsFunction | None = None,
        max_dets: int | None = None,
    ) -> None:
        """`labels` holds the data set's label for each of the detector's, or -1. `max_dets` is for scoring."""
        self.dataset, self.labels, self.soft_nms, self.max_dets = dataset, labels, soft_nms, max_dets
        self.score_threshold, self.max_num, self.min_score = score_threshold, max_num, min_score
        self._inputs = [[torch.from_numpy(np.ascontiguousarray(column)) for column in each[:3]] for each in candidates]
        caps = ([cap for cap in (each.max_num, max_num) if cap is not None] for each in candidates)
        self._caps = [min(each, default=None) for each in caps]
        self._scales = np.tile(np.array([each.scale for each in candidates], np.float32), 2)
        self._clipped = np.array([each.clip for each in candidates])

    def results(self, settings: Setting | Sequence[Setting]) -> Results:
        """The detections with one setting, or with one for each image."""
        each = settings if isinstance(settings, Sequence) else [settings] * len(self._caps)
        return collect(self.dataset, [self._detect(image, setting) for image, setting in enumerate(each)])

    def score(self, results: Results, cut: float | None = None, iou_type: IouType = "bbox") -> Scores:
        return evaluate(self.dataset, results, iou_type, max_dets=self.max_dets, score_threshold=cut)

    def _detect(self, image: int, setting: Setting) -> Detections:
        inputs = self._inputs[image]
        if isinstance(setting, SoftNms):
            found = self._soft(setting, *inputs)
        else:
            found = suppress(inputs[0], inputs[1], inputs[2], setting.for_detector(self.score_threshold))
        boxes, scores, keep = (column.numpy()[: self._caps[image]] for column in found)
        boxes, labels = boxes * self._scales[image], self.labels[inputs[2].numpy()[keep]]
        wanted = (labels >= 0) & (scores > (-np.inf if self.min_score is None else np.float32(self.min_score)))
        if self._clipped[image]:
            boxes = boxes.clip(0, np.tile(self.dataset.sizes[image], 2))
            wanted &= (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        return Detections(boxes, scores, labels).select(wanted)

    def _soft(self, setting: SoftNms, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As for ours, the threshold holds for the boxes that have decayed."""
        if self.soft_nms is None or not len(scores):
            return boxes, scores, labels
        threshold = self.score_threshold or 0.0
        lowest = min(threshold, float(scores.min()))
        final, keep = self.soft_nms(boxes, scores, labels, **asdict(setting), min_score=lowest)
        wanted = (final > threshold) | (final >= scores[keep])
        return boxes[keep[wanted]], final[wanted], keep[wanted]
