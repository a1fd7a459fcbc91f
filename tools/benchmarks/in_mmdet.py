"""The loss and the NMS as MMDetection calls them, and whole steps of its detectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmcv.ops import batched_nms
from mmdet.apis import inference_detector, init_detector
from mmdet.models.losses import CIoULoss, GIoULoss
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from mmengine.logging import MMLogger
from mmengine.structures import InstanceData
from torch import Tensor

from ciou_plugin import RECIPE_OPTIONS
from ciou_plugin.mmdet import CompleteIoULoss, install

from . import inputs
from .boxes import DETECTORS
from .harness import Case, Context
from .losses import step
from .nms import SOFT, SOFT_NMS, over

CONFIGS = Path(__file__).parents[2] / "configs" / "mmdet"
PLAIN_NMS = {"type": "nms", "iou_threshold": 0.65}
RECIPE_NMS = {"type": "ClusterNMS", **RECIPE_OPTIONS}


def _training_step(recipe: str) -> Callable[[], None]:
    """Forward and backward on one batch, from the same weights for each recipe."""
    torch.manual_seed(0)
    model = init_detector(CONFIGS / recipe, palette="coco", device="cpu").train()
    MMLogger.get_current_instance().setLevel("WARNING")  # it lists every weight
    model.init_weights()
    images, samples = [], []
    for image, boxes, labels in inputs.batch():
        size = tuple(image.shape[1:])
        samples.append(
            DetDataSample(metainfo={"img_shape": size}, gt_instances=InstanceData(bboxes=boxes, labels=labels))
        )
        images.append(image)

    def run() -> None:
        model.zero_grad()
        batch = model.data_preprocessor({"inputs": images, "data_samples": samples}, True)
        model.parse_losses(model(**batch, mode="loss"))[0].backward()

    run()
    return run


def _predictions(data: Path) -> Case:
    model = init_detector(CONFIGS / "yolox_nano_ciou.py", str(data / inputs.CHECKPOINT), palette="coco", device="cpu")
    images = sorted(map(str, (data / "coco" / "val2017").iterdir()))[:4]

    def run(nms: dict[str, Any]) -> None:
        model.bbox_head.test_cfg.nms = nms
        inference_detector(model, images)

    run(RECIPE_NMS)
    peer, name = "plain NMS", "MMDetection: a prediction of YOLOX-nano, with the recipes' NMS"
    return Case(name, partial(run, RECIPE_NMS), {peer: partial(run, PLAIN_NMS)}, {peer: 1}, items=len(images), turns=15)


def _in_head(cfg: ConfigDict, boxes: Tensor, scores: Tensor, labels: Tensor) -> None:
    """The line of a dense head that runs the NMS. It gets a copy of the boxes, as a merge writes into them."""
    batched_nms(boxes.clone(), scores, labels, cfg.nms)


def _nms(context: Context, name: str) -> Case:
    install(__name__, write_back="boxes")
    detector, scenes = DETECTORS[name], inputs.detector_candidates(context, name)
    plain = {**PLAIN_NMS, "iou_threshold": detector.iou_threshold}
    soft = {**SOFT_NMS, "min_score": detector.score_threshold}
    ours, *peers = (
        over(partial(_in_head, ConfigDict(score_thr=detector.score_threshold, nms=nms)), scenes)
        for nms in (RECIPE_NMS, plain, soft)
    )
    ours()
    name = f"MMDetection: the recipes' NMS in a head, for an image of {name}"
    return Case(name, ours, dict(zip(("mmcv", SOFT), peers, strict=True)), items=len(scenes))


def cases(context: Context) -> Iterator[Case]:
    for name, count, weight, target in [
        ("256 rows", 256, torch.ones(256), 10),
        ("200,000 rows, 1% weighted", 200_000, inputs.sparse_weights(context, 200_000), 30),
    ]:
        arguments = *inputs.loss_rows(context, count), weight
        ours, *peers = (step(loss(), *arguments, avg_factor=100.0) for loss in (CompleteIoULoss, CIoULoss, GIoULoss))
        steps = dict(zip(("`CIoULoss`", "`GIoULoss`"), peers, strict=True))
        yield Case(f"MMDetection: `CompleteIoULoss`, {name}", ours, steps, {"`CIoULoss`": target})

    if context.data is not None:
        yield from (_nms(context, name) for name in DETECTORS)

    peer = {"`GIoULoss`": _training_step("small_giou.py")}
    name = "MMDetection: a training step of the small FCOS"
    yield Case(name, _training_step("small_ciou.py"), peer, dict.fromkeys(peer, 1), turns=40)
    if context.data is not None:
        yield _predictions(context.data)
