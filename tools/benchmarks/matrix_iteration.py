"""The paper's own form of the NMS, for the tests and the benchmark."""

import torch
from torch import Tensor
from torchvision.ops import box_iou


def matrix_nms(boxes: Tensor, scores: Tensor, labels: Tensor, decay_and_merge: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Cluster-NMS on one N × N matrix, with the DIoU criterion at 0.5 and, if asked, the paper's decay and merge."""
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
