"""The loss and the NMS as Detectron2 calls them, and whole steps of its detectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.config import get_cfg
from detectron2.layers import batched_nms
from detectron2.modeling import build_model
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from ciou_plugin import RECIPE_OPTIONS
from ciou_plugin.detectron2 import CIoUOutputLayers, ClusterNMS, add_ciou_config

from . import inputs
from .boxes import DETECTORS
from .harness import Case, Context
from .losses import step
from .nms import over

RECIPE = Path(__file__).parents[2] / "configs" / "detectron2" / "small_ciou.yaml"
STOCK = ("MODEL.CIOU.NMS.ENABLED", False, "MODEL.RETINANET.BBOX_REG_LOSS_TYPE", "giou")  # the host's own code runs


def _box_head_loss(context: Context, layers: Any, loss: str) -> Callable[[], None]:
    """Selecting the foreground and decoding it, which are Detectron2's, and the loss."""
    head = layers(8, box2box_transform=Box2BoxTransform((10, 10, 5, 5)), num_classes=1, box_reg_loss_type=loss)
    proposals, targets = (each.detach() for each in inputs.loss_rows(context, 1024))
    classes = (torch.arange(1024) % 4 > 0).long()  # a quarter is foreground
    deltas = torch.zeros(1024, 4, requires_grad=True)
    return step(lambda deltas: head.box_reg_loss(proposals, targets, deltas, classes), deltas)


def _nms(context: Context, name: str) -> Case:
    detector, nms = DETECTORS[name], ClusterNMS(**RECIPE_OPTIONS)
    images = [
        [Instances((640, 640), pred_boxes=Boxes(boxes), scores=scores, pred_classes=labels)]
        for boxes, scores, labels in inputs.detector_candidates(context, name)
    ]

    def stock(found: Instances) -> Instances:
        keep = batched_nms(found.pred_boxes.tensor, found.scores, found.pred_classes, detector.iou_threshold)
        return found[keep[: detector.max_num]]

    ours = over(lambda found: nms(found, detector.iou_threshold, detector.max_num, detector.score_threshold), images)
    ours()
    name = f"Detectron2: the recipes' NMS on `Instances`, for an image of {name}"
    return Case(name, ours, {"plain NMS": over(stock, images)}, items=len(images))


def _detector_step(training: bool, *options: object) -> Callable[[], None]:
    """On one batch, from the same weights each time. They are untrained, so 2,000 candidates an image reach the NMS."""
    cfg = get_cfg()
    add_ciou_config(cfg)
    cfg.merge_from_file(str(RECIPE))
    retinanet = "MODEL.RETINANET"
    cfg.merge_from_list(
        ["MODEL.DEVICE", "cpu", f"{retinanet}.NUM_CLASSES", 3, f"{retinanet}.SCORE_THRESH_TEST", 0.005, *options]
    )
    torch.manual_seed(0)
    model = build_model(cfg).train(training)
    batch = [
        {"image": image, "instances": Instances(tuple(image.shape[1:]), gt_boxes=Boxes(boxes), gt_classes=labels)}
        for image, boxes, labels in inputs.batch()
    ]

    def run() -> None:
        with EventStorage(), torch.set_grad_enabled(training):
            model.zero_grad()
            output = model(batch)
            if training:
                sum(output.values()).backward()

    run()
    return run


def cases(context: Context) -> Iterator[Case]:
    peers = {f'its own "{loss}"': _box_head_loss(context, FastRCNNOutputLayers, loss) for loss in ("ciou", "giou")}
    yield Case(
        "Detectron2: a box head's loss, 256 rows, with decoding",
        _box_head_loss(context, CIoUOutputLayers, "ciou"),
        peers,
    )

    if context.data is not None:
        yield from (_nms(context, name) for name in DETECTORS)

    for training, name, peer in [
        (True, "a training step of the small RetinaNet", 'its own "giou"'),
        (False, "its predictions on four images, with the recipes' NMS", "plain NMS"),
    ]:
        yield Case(
            f"Detectron2: {name}",
            _detector_step(training),
            {peer: _detector_step(training, *STOCK)},
            {peer: 1},
            turns=40,
        )
