"""Predicting with an MMDetection model."""

import copy
import threading
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import CenterCrop, Compose, LoadImageFromFile, RandomFlip, Resize
from mmdet.datasets import CocoDataset
from mmdet.datasets.transforms import LoadImageFromNDArray, RandomCrop
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine import Config, ConfigDict, init_default_scope
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseTTAModel, revert_sync_batchnorm

from ciou_plugin.data.masks import encode_masks
from ciou_plugin.data.records import Detections, Image
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.checkpoints import check_whole, classes_of_unnamed
from ciou_plugin.hosts.config import Config as LoadedConfig
from ciou_plugin.hosts.keys import value_at
from ciou_plugin.hosts.predictor import Candidates, Pixels, Predictor, size_of
from ciou_plugin.mmdet.dispatch import recorded
from ciou_plugin.mmdet.engine import data
from ciou_plugin.mmdet.engine.checkpoints import Checkpoint
from ciou_plugin.mmdet.engine.images import Loading
from ciou_plugin.mmdet.engine.speed import optimize_for_cpu
from ciou_plugin.ops.nms import suppress

NOT_REPLAYED = "The NMS cannot be replayed, as the detector"


def load(config: LoadedConfig, path: Path, classes: Sequence[str], device: str) -> Predictor:
    """Changes `config`, which must be a copy."""
    cfg, checkpoint = config.cfg, Checkpoint(path)
    init_default_scope(cfg.get("default_scope") or "mmdet")
    loader, count, stored = data.test_loader(cfg), data.class_count(cfg), checkpoint.classes
    own = data.own_classes(cfg) or CocoDataset.METAINFO["classes"]
    unnamed = partial(classes_of_unnamed, path, own, count or len(own), classes)
    model = _build(cfg, len(names := stored or unnamed()))
    if stored and count and checkpoint.reshaped_keys(model) and not checkpoint.reshaped_keys(_build(cfg, count)):
        # MMDetection stores its data set's names, however many outputs the config gives the model.
        spare = [f"unnamed {label}" for label in range(len(stored), count)]
        model = _build(cfg, len(names := [*stored, *spare] if spare else unnamed()))
    check_whole(path, checkpoint.load_into(model), ("backbone.", "neck."))
    model = revert_sync_batchnorm(model).eval().to(device)
    if device == "cpu":
        optimize_for_cpu(model)
    if config.tta:
        model = MODELS.build({**cfg.tta_model, "module": model}).eval()
        data.leaves(loader.dataset)[0].pipeline = cfg.tta_pipeline
    predictor = MMDetPredictor(model, cfg, loader, names, value_at(cfg, "test_cfg.fp16", False))
    predictor.pixel_range = checkpoint.pixel_range
    return predictor


def _build(cfg: Config, classes: int) -> torch.nn.Module:
    data.set_class_count(cfg, classes)
    with as_user_error("The config's model cannot be built", "fix that setting"):
        return MODELS.build(copy.deepcopy(cfg.model))


class MMDetPredictor(Predictor):
    """`loader` gives the pipeline, the batch size and the number of workers."""

    def __init__(self, model: Any, cfg: Config, loader: ConfigDict, classes: Sequence[str], half: bool = False) -> None:
        self.model, self.classes, self.iou_types, self._half = model, tuple(classes), data.iou_types(cfg), half
        with as_user_error("The config's test pipeline cannot be built", "fix that setting"):
            self._pipeline = _in_image_pixels(Compose(data.leaves(loader.dataset)[0].pipeline))
        self._loading = Loading(cfg)
        self.raw_pixels = bool(self._loading.raw_steps)
        self.batch_size = 1 if isinstance(model, BaseTTAModel) else loader.get("batch_size", 1)
        self._lock = threading.Lock()  # a layer may keep state between calls
        if next(model.parameters()).is_cpu:  # a larger batch outgrows the caches
            self.batch_size = min(self.batch_size, 4)
        self.readers = max(loader.get("num_workers", 0), 1)

    def prepare(self, image: Pixels) -> dict[str, Any]:
        width, height = size_of(image)
        record = {"img_id": 0, "width": width, "height": height, "instances": [], "seg_map_path": None}
        record["scale_factor"] = (1.0, 1.0)  # for a pipeline that does not resize
        loader, *steps = self._pipeline.transforms
        if isinstance(image, Image):
            return Compose(steps)(self._loading.checked(loader(record | {"img_path": str(image.path)}), image))
        if type(loader) not in (LoadImageFromFile, LoadImageFromNDArray) or loader.imdecode_backend == "tifffile":
            raise UserError(f"The config's {type(loader).__name__} reads files in a way of its own: pass paths.")
        pixels = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY if "gray" in loader.color_type else cv2.COLOR_RGB2BGR)
        return Compose([LoadImageFromNDArray(to_float32=loader.to_float32), *steps])(record | {"img": pixels})

    def shape(self, prepared: dict[str, Any]) -> Any:
        return getattr(prepared["inputs"], "shape", None)

    def run(self, batch: list[dict[str, Any]]) -> list[Detections]:
        if self.model.training:
            self.model.eval()
        device = next(self.model.parameters()).device
        with self._lock, torch.no_grad(), torch.autocast(device.type, enabled=self._half):
            return list(map(_detections, self.model.test_step(pseudo_collate(batch))))

    def run_to_nms(self, batch: list[dict[str, Any]]) -> list[Candidates]:
        """A head skips the NMS for an image with no candidates."""
        context, calls = copy_context(), list[Any]()
        context.run(recorded.set, calls)
        detections = context.run(self.run, batch)
        if len(calls) != sum(len(found.scores) > 0 for found in detections):
            raise UserError(f"{NOT_REPLAYED} does not run one NMS for each image: choose one that does.")
        return [
            _candidates(calls.pop(0), found, each["data_samples"]) if len(found.scores) else Candidates(*found[:3])
            for found, each in zip(detections, batch, strict=True)
        ]


def _resize_further(step: Resize, record: dict[str, Any]) -> dict[str, Any]:
    """MMDetection's resizing steps each record their own scale, so it would undo only the last of several."""
    (x, y), record = record["scale_factor"], step(record)
    return record | {"scale_factor": (x * record["scale_factor"][0], y * record["scale_factor"][1])}


def _in_image_pixels(pipeline: Compose, augments: bool = False) -> Compose:
    """Make a test pipeline give boxes in the image's own pixels, or refuse it."""
    for at, step in enumerate(pipeline.transforms):
        if isinstance(step, CenterCrop | RandomCrop) or (isinstance(step, RandomFlip) and step.prob and not augments):
            raise UserError(
                f"The test pipeline has {type(step).__name__}, which MMDetection does not undo, so the boxes would "
                "be in the wrong place: take that step out."
            )
        if isinstance(step, Resize) and type(step).__module__.startswith(("mmcv.", "mmdet.")):
            pipeline.transforms[at] = partial(_resize_further, step)
        for view in getattr(step, "subroutines", ()):
            _in_image_pixels(view, augments=True)
    return pipeline


def _detections(sample: DetDataSample) -> Detections:
    found = sample.pred_instances.cpu()
    masks = encode_masks(found.masks.numpy()) if "masks" in found else None
    boxes = get_box_tensor(found.bboxes).float().numpy().reshape(-1, 4)
    return Detections(boxes, found.scores.float().numpy(), found.labels.long().numpy(), masks)


def _candidates(call: list[Any], found: Detections, sample: DetDataSample) -> Candidates:
    """Those of a recorded call of the NMS, if the detections follow from it."""
    boxes, scores, labels, options = call
    kept, final, keep = (column.numpy()[: len(found.scores)] for column in suppress(boxes, scores, labels, options))
    x, y = sample.get("scale_factor", (1, 1))
    corner = sample.ori_shape[::-1] * 2

    def error(scale: tuple[float, float], clip: bool) -> float:
        scaled = kept * (scale * 2)
        return np.abs((scaled.clip(0, corner) if clip else scaled) - found.boxes).max()

    if np.array_equal(labels.numpy()[keep], found.labels) and np.allclose(final, found.scores, atol=1e-3):
        # Detectors with masks run the NMS at the network's scale, and MMYOLO's clip their boxes after it.
        steps = min(product([(1, 1), (1 / x, 1 / y)], [False, True]), key=lambda each: error(*each))
        if error(*steps) <= 1:
            return Candidates(boxes.numpy(), scores.numpy(), labels.numpy(), *steps)
    raise UserError(
        f"{NOT_REPLAYED} changes what the NMS returns: choose another, turn off any score_voting, or, if its code "
        "makes the NMS class-agnostic, set class_agnostic=True in its nms."
    )
