"""The loss and the NMS as MMDetection calls them, and whole steps of its detectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmcv.ops import batched_nms
from mmdet.apis import inference_detector, init_detector
from mmdet.models.dense_heads import yolox_head
from mmdet.models.losses import CIoULoss, GIoULoss
from mmdet.structures import DetDataSample
from mmengine.logging import MMLogger
from mmengine.structures import InstanceData

from ciou_plugin.mmdet import CompleteIoULoss

from . import inputs
from .harness import Case, Context
from .losses import step
from .nms import SOFT, SOFT_NMS, over

CONFIGS = Path(__file__).parents[2] / "configs" / "mmdet"
PLAIN_NMS = {"type": "nms", "iou_threshold": 0.65}
RECIPE_NMS = {"type": "ClusterNMS", "decay": "distance", "merge_threshold": 0.8}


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
    peer, name = "plain NMS", "MMDetection: a prediction of YOLOX-nano, with decay and merge"
    return Case(name, partial(run, RECIPE_NMS), {peer: partial(run, PLAIN_NMS)}, {peer: 1}, items=len(images), turns=15)


def cases(context: Context) -> Iterator[Case]:
    for name, count, weight, target in [
        ("256 rows", 256, torch.ones(256), 10),
        ("200,000 rows, 1% weighted", 200_000, inputs.sparse_weights(context, 200_000), 30),
    ]:
        arguments = *inputs.loss_rows(context, count), weight
        ours, *peers = (step(loss(), *arguments, avg_factor=100.0) for loss in (CompleteIoULoss, CIoULoss, GIoULoss))
        steps = dict(zip(("`CIoULoss`", "`GIoULoss`"), peers, strict=True))
        yield Case(f"MMDetection: `CompleteIoULoss`, {name}", ours, steps, {"`CIoULoss`": target})

    images = inputs.candidates(context)[::3]
    stock = {"mmcv": over(partial(batched_nms, nms_cfg=PLAIN_NMS), images)}

    def in_head(nms: dict[str, Any]) -> Callable[[], None]:
        """With a copy of the boxes for each call, as a merge writes into them."""
        run = over(lambda boxes, *rest: yolox_head.batched_nms(boxes.clone(), *rest, nms), images)
        run()
        return run

    name = f"MMDetection: `ClusterNMS`, {inputs.origin(context)} candidates"
    yield Case(name, in_head({"type": "ClusterNMS", "iou_threshold": 0.65}), stock, items=len(images))
    stock = {**stock, SOFT: over(partial(batched_nms, nms_cfg=SOFT_NMS), images)}
    yield Case(f"{name}, with decay and merge", in_head(RECIPE_NMS), stock, items=len(images))

    peer = {"`GIoULoss`": _training_step("small_giou.py")}
    name = "MMDetection: a training step of the small FCOS"
    yield Case(name, _training_step("small_ciou.py"), peer, dict.fromkeys(peer, 1), turns=40)
    if context.data is not None:
        yield _predictions(context.data)
