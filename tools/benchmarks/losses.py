"""The loss functions and `box_overlap`."""

from __future__ import annotations

import importlib.util
import math
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision import ops

from ciou_plugin import box_overlap, ciou_loss, diou_loss, giou_loss
from ciou_plugin.ops.loss_module import BoxLoss
from ciou_plugin.ops.loss_table import LOSSES

from . import inputs
from .harness import Case, Context


def plain_ciou_loss(pred: Tensor, target: Tensor) -> Tensor:
    """Summed. It is here to be given to `torch.compile`."""
    px1, py1, px2, py2 = pred.unbind(1)
    tx1, ty1, tx2, ty2 = target.unbind(1)
    shared = (px2.minimum(tx2) - px1.maximum(tx1)).clamp(min=0) * (py2.minimum(ty2) - py1.maximum(ty1)).clamp(min=0)
    iou = shared / ((px2 - px1) * (py2 - py1) + (tx2 - tx1) * (ty2 - ty1) - shared + 1e-7)
    diagonal = (px2.maximum(tx2) - px1.minimum(tx1)) ** 2 + (py2.maximum(ty2) - py1.minimum(ty1)) ** 2
    centres = ((px1 + px2 - tx1 - tx2) ** 2 + (py1 + py2 - ty1 - ty2) ** 2) / 4
    v = 4 / math.pi**2 * (((tx2 - tx1) / (ty2 - ty1)).atan() - ((px2 - px1) / (py2 - py1)).atan()) ** 2
    alpha = ((iou >= 0.5) * v / (1 - iou + v + 1e-7)).detach()
    return (1 - iou + centres / (diagonal + 1e-7) + alpha * v).sum()


def step(loss: Callable[..., Tensor], pred: Tensor, *arguments: Any, **keywords: Any) -> Callable[[], None]:
    """Forward and backward. It has run once, so that whatever compiles has done so."""

    def run() -> None:
        pred.grad = None
        loss(pred, *arguments, **keywords).backward()

    run()
    return run


def later_losses(context: Context, count: int) -> Iterator[Case]:
    """Each may take twice the time of our CIoU. They run as modules, so WIoU also updates its running mean."""
    rows = inputs.loss_rows(context, count)
    for name in ("eiou", "siou", "wiou-v1", "wiou", "alpha-ciou"):
        row, steps = LOSSES[name], {"our CIoU": step(BoxLoss("ciou", "sum"), *rows)}
        if name == "siou" and importlib.util.find_spec("mmdet"):
            theirs = importlib.import_module("mmdet.models.losses").SIoULoss(reduction="sum", neg_gamma=True)
            steps["MMDetection"] = step(theirs, *rows)
        ours = step(BoxLoss(row.kind, "sum", **row.settings).to(context.device), *rows)
        yield Case(f"{row.title}, {count:,} rows", ours, steps, {"our CIoU": 0.5, "MMDetection": 10})


def cases(context: Context) -> Iterator[Case]:
    on_cpu = context.device == "cpu"
    hosts = {}
    if importlib.util.find_spec("mmdet"):
        hosts["MMDetection"] = importlib.import_module("mmdet.models.losses").CIoULoss(reduction="sum")
    if importlib.util.find_spec("detectron2"):
        hosts["Detectron2"] = partial(importlib.import_module("detectron2.layers").ciou_loss, reduction="sum")
    peers = {**hosts, "torchvision": partial(ops.complete_box_iou_loss, reduction="sum")}
    if shutil.which("g++") and not hosts:  # beside the hosts, torch is too old to do it justice
        # For each size anew: one dynamic kernel would keep the threading that suits the first size.
        peers["`torch.compile`"] = torch.compile(plain_ciou_loss, dynamic=False)

    for count in (16, 256, 4096, 200_000):
        rows = inputs.loss_rows(context, count)
        targets = {} if count == 16 else dict.fromkeys(("MMDetection", "torchvision"), 10 if on_cpu else 5)
        steps = {name: step(peer, *rows) for name, peer in peers.items()}
        yield Case(f"`ciou_loss`, {count:,} rows", step(ciou_loss, *rows, reduction="sum"), steps, targets)

    pred, target = inputs.loss_rows(context, 200_000)
    weight = inputs.sparse_weights(context, 200_000)

    def on_positives(pred: Tensor) -> Tensor:
        positive = weight[:, 0].nonzero()[:, 0]
        return ops.complete_box_iou_loss(pred[positive], target[positive], reduction="sum")

    steps = {"torchvision, on the weighted rows": step(on_positives, pred)}
    if "MMDetection" in hosts:
        steps["MMDetection"] = step(hosts["MMDetection"], pred, target, weight)
    ours = step(ciou_loss, pred, target, weight, "sum")
    yield Case("`ciou_loss`, 200,000 rows, 1% weighted", ours, steps, {"MMDetection": 30})

    rows = inputs.loss_rows(context, 4096)
    for loss, peer in ((giou_loss, ops.generalized_box_iou_loss), (diou_loss, ops.distance_box_iou_loss)):
        steps = {"torchvision": step(peer, *rows, reduction="sum")}
        yield Case(f"`{loss.__name__}`, 4,096 rows", step(loss, *rows, reduction="sum"), steps)

    for count in (256, 4096, 200_000):
        yield from later_losses(context, count)

    for first, second in ((20, 100), (20, 100_000)):
        boxes = target[:first], target[-second:]
        for kind, peer in (("ciou", ops.complete_box_iou), ("iou", ops.box_iou)):
            box_overlap(*boxes, kind)
            name = f'`box_overlap`, "{kind}", {first} × {second:,}, no backward'
            yield Case(name, partial(box_overlap, *boxes, kind), {"torchvision": partial(peer, *boxes)})

    if "MMDetection" in hosts:
        boxes = target[:20], target[-100_000:]
        calculator = importlib.import_module("ciou_plugin.mmdet").CompleteIoUOverlaps2D()
        stock = importlib.import_module("mmdet.models.task_modules").BboxOverlaps2D()
        name = "CIoU as an assigner's `iou_calculator`, 20 × 100,000"
        yield Case(name, partial(calculator, *boxes), {"MMDetection's plain IoU": partial(stock, *boxes)})
