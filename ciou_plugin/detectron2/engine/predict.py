"""Predicting with a Detectron2 model."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data.detection_utils import convert_PIL_to_numpy
from detectron2.data.transforms import AugInput
from detectron2.evaluation import inference_context
from detectron2.modeling import GeneralizedRCNN, GeneralizedRCNNWithTTA, ProposalNetwork, SemanticSegmentor
from detectron2.structures import Instances
from torch import nn

from ciou_plugin.data.masks import encode_masks
from ciou_plugin.data.records import Detections, Image
from ciou_plugin.detectron2.config.loading import AnyConfig
from ciou_plugin.detectron2.engine.checkpoints import Checkpoint
from ciou_plugin.detectron2.engine.logs import logging_to
from ciou_plugin.detectron2.nms import ClusterNMS
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.checkpoints import classes_of_unnamed
from ciou_plugin.hosts.predictor import Candidates, Pixels, Predictor, size_of


def build_model(config: AnyConfig, classes: Sequence[str], device: str) -> nn.Module:
    """Changes `config`, which must be a copy."""
    name = config.path.name
    with as_user_error(f"Detectron2 cannot build the model of {name}", "fix the config or its options"):
        config.prepare(classes, device)
        model = config.build_model()
    needs_proposals = isinstance(model, GeneralizedRCNN) and model.proposal_generator is None
    if needs_proposals or isinstance(model, ProposalNetwork | SemanticSegmentor):
        raise UserError(f"{name} does not go from images to labelled boxes: run it with Detectron2's train_net.py.")
    return model


@logging_to(None)
def load(config: AnyConfig, path: Path, classes: Sequence[str], device: str) -> Predictor:
    checkpoint, own = Checkpoint(path), config.summary.classes or ()
    count = next(map(config.get, config.class_count_keys()), None)
    names = checkpoint.classes or classes_of_unnamed(path, own, count, classes)
    model = build_model(config, names, device).eval()
    checkpoint.load_exactly(model)
    predictor = Detectron2Predictor(config, model, tuple(names), config.tta or config.setting("tta"))
    predictor.pixel_range = checkpoint.pixel_range
    return predictor


class Detectron2Predictor(Predictor):
    """It runs one image at a time, as Detectron2 tests."""

    def __init__(self, config: AnyConfig, model: nn.Module, classes: tuple[str, ...], tta: bool = False) -> None:
        self.model, self.classes, self.iou_types = model, classes, config.summary.iou_types
        self._mapper, self.readers = config.build_mapper(training=False), max(config.setting("workers", 0), 1)
        self.raw_pixels = config.summary.raw_pixels
        self._lock = threading.Lock()  # some layers count their calls, such as the batch norm of a dense head
        if tta and not (isinstance(config.cfg, CfgNode) and isinstance(model, GeneralizedRCNN)):
            raise UserError("Detectron2 has test-time augmentation only for R-CNNs in YAML configs: test without it.")
        with as_user_error("Detectron2 cannot augment this model", "test without test-time augmentation"):
            self._network = GeneralizedRCNNWithTTA(config.cfg, model).eval() if tta else model

    def prepare(self, image: Pixels) -> dict[str, Any]:
        width, height = size_of(image)
        if isinstance(image, Image):
            return self._mapper({"file_name": str(image.path)}) | {"width": width, "height": height}
        if type(self._mapper).__call__ is not DatasetMapper.__call__:
            raise UserError("The config's test mapper reads files in a way of its own: pass paths.")
        changing = AugInput(convert_PIL_to_numpy(PIL.Image.fromarray(image), self._mapper.image_format))
        self._mapper.augmentations(changing)
        pixels = torch.as_tensor(changing.image.transpose(2, 0, 1).copy())
        return {"image": pixels, "width": width, "height": height}

    def shape(self, prepared: dict[str, Any]) -> torch.Size:
        return prepared["image"].shape[1:]

    def run(self, batch: list[dict[str, Any]]) -> list[Detections]:
        with self._lock, torch.no_grad(), inference_context(self._network):
            found = self._network(batch)[0]["instances"].to("cpu")
        masks = encode_masks(found.pred_masks.numpy()) if found.has("pred_masks") else None
        return [Detections(*_arrays(found), masks)]

    def run_to_nms(self, batch: list[dict[str, Any]]) -> list[Candidates]:
        """The NMS is made to keep no box, so that no mask is drawn."""
        layers, calls = [part for part in self.model.modules() if isinstance(part, ClusterNMS)], []
        if self._network is not self.model:
            raise UserError("Test-time augmentation runs the NMS twice, so it cannot be tuned: turn it off.")

        def record(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            calls.append(arguments[0])
            return *arguments[:2], 0

        with layers[-1].register_forward_pre_hook(record):
            self.run(batch)
        found, (image,) = calls.pop(), batch
        scale = image["width"] / found.image_size[1], image["height"] / found.image_size[0]
        return [Candidates(*_arrays(found.to("cpu")), scale, clip=True)]


def _arrays(found: Instances) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return found.pred_boxes.tensor.numpy(), found.scores.numpy(), found.pred_classes.numpy()
