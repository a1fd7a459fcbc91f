"""Predicting with an MMDetection model on image files."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from mmdet.datasets import CocoDataset
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmdet.structures.mask import encode_mask_results
from mmengine import Config, ConfigDict
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.model import BaseTTAModel, revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner import autocast

from ciou_plugin.data.masks import as_text
from ciou_plugin.data.records import Detections, Image
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.checkpoints import classes_of_unnamed
from ciou_plugin.hosts.protocol import Candidates
from ciou_plugin.mmdet.candidates import recording
from ciou_plugin.mmdet.engine import data
from ciou_plugin.mmdet.engine.checkpoints import load_exactly, read, reshaped_keys
from ciou_plugin.mmdet.engine.images import Pipeline
from ciou_plugin.mmdet.engine.speed import optimize_for_cpu


def load(cfg: Config, checkpoint: Path, classes: Sequence[str] | None, tta: bool) -> Predictor:
    weights, stored = read(str(checkpoint))
    own = data.own_classes(cfg) or CocoDataset.METAINFO["classes"]
    names = stored or classes_of_unnamed(checkpoint, own, data.class_count(cfg) or len(own), classes or ())
    init_default_scope(cfg.get("default_scope") or "mmdet")
    loader, count = data.test_loader(cfg), data.class_count(cfg) or 0
    model = _build(cfg, len(names))
    # MMDetection lets a model train on a few classes with the config's 80 outputs left in place.
    may_have_spare = stored and count > len(names) and reshaped_keys(model, weights)
    if may_have_spare and not reshaped_keys(_build(cfg, count), weights):
        model, names = _build(cfg, count), [*names, *(f"unnamed {label}" for label in range(len(names), count))]
    load_exactly(model, weights, checkpoint, len(names))
    model = revert_sync_batchnorm(model).to(get_device())
    if get_device() == "cpu":
        optimize_for_cpu(model)
    if tta:
        model = MODELS.build({**cfg.tta_model, "module": model})
        data.leaves(loader.dataset)[0].pipeline = cfg.tta_pipeline
    return Predictor(model, loader, names, half=(cfg.get("test_cfg") or {}).get("fp16", False))


def _build(cfg: Config, classes: int) -> torch.nn.Module:
    data.set_class_count(cfg, classes)
    with as_user_error("The config's model cannot be built", "fix that setting"):
        return MODELS.build(copy.deepcopy(cfg.model))


class Predictor:
    """The `Detector` of the host protocol. `loader` gives the pipeline, the batch size and the number of workers."""

    def __init__(self, model: Any, loader: ConfigDict, classes: Sequence[str], half: bool = False) -> None:
        self.classes = tuple(classes)
        self.model, self._half = model, half
        with as_user_error("The config's test pipeline cannot be built", "fix that setting"):
            self._pipeline = Pipeline(data.leaves(loader.dataset)[0].pipeline, model)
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
        masks = [as_text(mask) for mask in encode_mask_results(found.masks.numpy())]
    boxes = get_box_tensor(found.bboxes).float().numpy().reshape(-1, 4)
    return Detections(boxes, found.scores.float().numpy(), found.labels.long().numpy(), masks)
