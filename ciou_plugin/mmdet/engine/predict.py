"""Predicting with an MMDetection model on image files."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmdet.structures.mask import encode_mask_results
from mmengine import ConfigDict
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseTTAModel
from mmengine.runner import autocast

from ciou_plugin.data.records import Detections, Image
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.protocol import Candidates
from ciou_plugin.mmdet.candidates import recording
from ciou_plugin.mmdet.engine.data import leaves
from ciou_plugin.mmdet.engine.images import Pipeline


class Predictor:
    """The `Detector` of the host protocol. `loader` gives the pipeline, the batch size and the number of workers."""

    def __init__(self, model: Any, loader: ConfigDict, classes: Sequence[str], half: bool = False) -> None:
        self.classes = tuple(classes)
        self.model, self._half = model, half
        with as_user_error("The config's test pipeline cannot be built", "fix that setting"):
            self._pipeline = Pipeline(leaves(loader.dataset)[0].pipeline, model)
        self._batch_size = 1 if isinstance(model, BaseTTAModel) else loader.get("batch_size", 1)
        self._threads = max(loader.get("num_workers", 0), 1)

    def predict(self, images: Sequence[Image]) -> Iterator[Detections]:
        for batch in self._batches(images):
            yield from map(_detections, self._step(batch))

    def candidates(self, images: Sequence[Image]) -> Iterator[Candidates]:
        for batch in self._batches(images):
            with recording(self.model) as calls:
                self._step(batch)
            if len(calls) != len(batch):
                raise UserError("This model's detections do not come from one final NMS, so there is none to tune.")
            yield from calls

    def _step(self, batch: list[dict[str, Any]]) -> list[DetDataSample]:
        self.model.eval()
        with torch.no_grad(), autocast(enabled=self._half):
            return self.model.test_step(pseudo_collate(batch))

    def _batches(self, images: Sequence[Image]) -> Iterator[list[dict[str, Any]]]:
        """Only inputs of one shape share a batch: padding would make a result depend on the image's neighbours."""
        for _, alike in itertools.groupby(self._inputs(images), key=lambda item: getattr(item["inputs"], "shape", 0)):
            while batch := list(itertools.islice(alike, self._batch_size)):
                yield batch

    def _inputs(self, images: Sequence[Image]) -> Iterator[dict[str, Any]]:
        """Threads keep two batches ahead of the model. Decoding and resizing release the GIL."""
        pipeline = self._pipeline.for_images(images)
        with ThreadPoolExecutor(self._threads) as pool:
            pending: deque[Future] = deque()
            for index, image in enumerate(images):
                record = {"img_path": str(image.path), "img_id": index, "instances": [], "seg_map_path": None}
                pending.append(pool.submit(pipeline, {**record, "width": image.width, "height": image.height}))
                if len(pending) > max(2 * self._batch_size, self._threads):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()


def _detections(sample: DetDataSample) -> Detections:
    found = sample.pred_instances.cpu()
    masks = None
    if "masks" in found:
        masks = [{**mask, "counts": mask["counts"].decode()} for mask in encode_mask_results(found.masks.numpy())]
    boxes = get_box_tensor(found.bboxes).float().numpy().reshape(-1, 4)
    return Detections(boxes, found.scores.float().numpy(), found.labels.long().numpy(), masks)
