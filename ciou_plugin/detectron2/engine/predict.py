"""A Detectron2 model as the protocol's `Detector`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import MapDataset
from detectron2.evaluation import inference_context
from detectron2.modeling import GeneralizedRCNN, GeneralizedRCNNWithTTA, ProposalNetwork, SemanticSegmentor
from detectron2.structures import Instances
from pycocotools import mask as mask_codec
from torch import nn
from torch.utils.data import DataLoader

from ciou_plugin.data.masks import as_text
from ciou_plugin.data.records import Detections, Image
from ciou_plugin.detectron2.config.base import Config, derives
from ciou_plugin.detectron2.config.loading import open_config
from ciou_plugin.detectron2.config.yacs import YamlConfig
from ciou_plugin.detectron2.engine.checkpoints import Checkpoint
from ciou_plugin.detectron2.engine.data import catalog_classes
from ciou_plugin.detectron2.engine.images import mapper_for
from ciou_plugin.detectron2.engine.logs import logging_to
from ciou_plugin.detectron2.nms import ClusterNMS
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.checkpoints import classes_of_unnamed
from ciou_plugin.hosts.protocol import Candidates, Job
from ciou_plugin.ops.options import NMSOptions

IMAGES_A_WORKER = 16  # for fewer, starting a loader process takes longer than reading them


def usable_device(name: str) -> str:
    """The config's device, or the CPU where that is a GPU and there is none."""
    return "cpu" if name.startswith("cuda") and not torch.cuda.is_available() else name


def build_model(config: Config, num_classes: int) -> nn.Module:
    settings, name = config.settings(), Path(config.source).name
    if derives(settings.architecture, ProposalNetwork, SemanticSegmentor) or settings.needs_proposals:
        raise UserError(f"{name} does not go from images to labelled boxes: run it with Detectron2's train_net.py.")
    with as_user_error(f"Detectron2 cannot build the model of {name}", "fix the config or its options"):
        config.prepare(num_classes, torch.device(usable_device(settings.device)))
        return config.build_model()


def load(job: Job, path: Path, classes: Sequence[str] | None) -> Predictor:
    config, checkpoint = open_config(job), Checkpoint(path)
    settings = config.settings()
    own = catalog_classes(settings.test_sets) or ()
    names = checkpoint.classes or classes_of_unnamed(path, own, settings.num_classes, classes or ())
    model = build_model(config, len(names))
    checkpoint.load_exactly(model)
    return Predictor(job, config, model, tuple(names), job.tta or settings.tta)


class Predictor:
    def __init__(self, job: Job, config: Config, model: nn.Module, classes: tuple[str, ...], tta: bool = False) -> None:
        self.classes, self._job, self.model, self._tta = classes, job, model, tta
        self._mapper, self._workers = config.build_mapper(training=False), config.settings().workers
        if tta and not (isinstance(config, YamlConfig) and isinstance(model, GeneralizedRCNN)):
            raise UserError("Detectron2 has test-time augmentation only for R-CNNs in YAML configs: test without it.")
        with as_user_error("Detectron2 cannot augment this model", "test without test-time augmentation"):
            self._network = GeneralizedRCNNWithTTA(config.cfg, model) if tta else model

    def _run(self, network: nn.Module, images: Sequence[Image]) -> Iterator[Instances]:
        """One image at a time, as Detectron2 tests: the padding of a batch would change the detections."""
        files = MapDataset([{"file_name": str(image.path)} for image in images], mapper_for(self._mapper, images))
        workers = min(self._workers, (os.cpu_count() or 1) - 1, len(images) // IMAGES_A_WORKER)
        with inference_context(network):
            for image, (inputs,) in zip(images, DataLoader(files, num_workers=workers, collate_fn=list), strict=True):
                with torch.no_grad(), logging_to(None):
                    (outputs,) = network([inputs | {"width": image.width, "height": image.height}])
                yield outputs["instances"].to("cpu")

    def predict(self, images: Sequence[Image]) -> Iterator[Detections]:
        for found in self._run(self._network, images):
            masks = _encode(found.pred_masks) if found.has("pred_masks") else None
            yield Detections(*_arrays(found), masks)

    def candidates(self, images: Sequence[Image]) -> Iterator[Candidates]:
        if self._tta:
            raise UserError("Test-time augmentation runs the NMS twice, so it cannot be tuned: turn it off.")
        model, calls = self._twin_with_our_nms(), []
        for module in model.modules():
            if isinstance(module, ClusterNMS):
                module.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
        for image, _ in zip(images, self._run(model, images), strict=True):
            found, _, limit, _ = calls.pop()
            scale = image.width / found.image_size[1], image.height / found.image_size[0]
            yield Candidates(*_arrays(found.to("cpu")), limit if limit >= 0 else None, scale, clip=True)

    def _twin_with_our_nms(self) -> nn.Module:
        """The stock NMS cannot be watched. This twin keeps no box, so it draws no mask."""
        with logging_to(None):
            config = open_config(self._job.swapped(nms=NMSOptions(max_num=0)))
            twin = build_model(config, len(self.classes))
        if not any(isinstance(module, ClusterNMS) for module in twin.modules()):
            raise UserError(f"{Path(config.source).name} cannot take our NMS: see `ciou adapt` for the reason.")
        twin.load_state_dict(self.model.state_dict())
        return twin


def _arrays(found: Instances) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return found.pred_boxes.tensor.numpy(), found.scores.numpy(), found.pred_classes.numpy()


def _encode(masks: torch.Tensor) -> list[dict[str, Any]]:
    columns = masks.transpose(1, 2).contiguous().numpy().astype(np.uint8, copy=False).T  # H x W x N, column by column
    return [as_text(code) for code in mask_codec.encode(columns)] if len(masks) else []
