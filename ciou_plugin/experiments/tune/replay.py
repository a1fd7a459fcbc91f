"""A detector's output under any NMS settings, from the candidates that it gave once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.records import Detections
from ciou_plugin.evaluation.results import Results, collect
from ciou_plugin.hosts.protocol import Candidates
from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import NMSOptions


class Replay:
    def __init__(self, dataset: Dataset, candidates: Sequence[Candidates], labels: np.ndarray) -> None:
        """`labels` holds the data set's label for each of the detector's, or -1."""
        self.dataset, self.labels = dataset, labels
        self._inputs = [[torch.from_numpy(np.ascontiguousarray(column)) for column in each[:3]] for each in candidates]
        self._limits = [each.max_num for each in candidates]
        self._scales = np.tile(np.array([each.scale for each in candidates], np.float32), 2)
        self._clipped = np.array([each.clip for each in candidates])

    def results(self, settings: NMSOptions | Sequence[NMSOptions]) -> Results:
        """The detections with one setting, or with one for each image."""
        each = [settings] * len(self._limits) if isinstance(settings, NMSOptions) else settings
        keys = list(zip(each, self._limits, strict=True))
        limited = {(options, limit): replace(options, max_num=limit) for options, limit in set(keys)}
        return collect(self.dataset, [self._detect(image, limited[key]) for image, key in enumerate(keys)])

    def _detect(self, image: int, options: NMSOptions) -> Detections:
        candidates, confidences, classes = self._inputs[image]
        boxes, scores, keep = (column.numpy() for column in suppress(candidates, confidences, classes, options))
        boxes, labels = boxes * self._scales[image], self.labels[classes.numpy()[keep]]
        wanted = labels >= 0
        if self._clipped[image]:
            boxes = boxes.clip(0, np.tile(self.dataset.sizes[image], 2))
            wanted &= (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        return Detections(boxes, scores, labels).select(wanted)
