"""Peers that no library ships: the paper's formulas, as a user would write them in torch."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torchvision.ops import box_iou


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


def matrix_nms(boxes: Tensor, scores: Tensor, labels: Tensor, decay_and_merge: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Cluster-NMS on one N × N matrix, with the DIoU criterion at 0.5 and, if asked, the recipes' decay and merge."""
    scores, order = scores.sort(descending=True, stable=True)
    boxes, labels = boxes[order], labels[order]
    iou = (box_iou(boxes, boxes) * (labels[:, None] == labels)).triu(1)
    x1, y1, x2, y2 = boxes.unbind(1)
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    diagonal = (x2[:, None].maximum(x2) - x1[:, None].minimum(x1)) ** 2
    diagonal += (y2[:, None].maximum(y2) - y1[:, None].minimum(y1)) ** 2
    distance = ((x[:, None] - x) ** 2 + (y[:, None] - y) ** 2) / diagonal
    X = iou - distance
    alive, before = torch.ones_like(scores, dtype=torch.bool), None
    while before is None or not torch.equal(alive, before):
        alive, before = (X * alive[:, None]).amax(0) <= 0.5, alive
    if not decay_and_merge:
        return boxes[alive], scores[alive], order[alive]
    weights = (X * (X > 0.8) * alive[:, None]).fill_diagonal_(1) * scores
    boxes = weights @ boxes / weights.sum(1, keepdim=True)
    scores = scores * (torch.exp(-((iou * alive[:, None]) ** 2) / 0.2) + distance**0.6).clamp(max=1).prod(0)
    kept = scores.argsort(descending=True, stable=True)[: int((scores > 0.001).sum())]
    return boxes[kept], scores[kept], order[kept]
