"""The NMS as the paper's matrix iteration, run on one tile at a time so that memory is bounded."""

from __future__ import annotations

import torch
from torch import Tensor

from ciou_plugin.ops.geometry import suppression, terms
from ciou_plugin.ops.options import NMSOptions

ROWS, COLUMNS = 512, 4096  # of a tile; its first ROWS columns are its own rows


def _find_survivors(suppresses: Tensor, candidates: Tensor) -> Tensor:
    """Cluster-NMS: only survivors suppress, repeated until nothing changes. Each round decides another box."""
    survivors = candidates
    while True:
        update = candidates & ~(suppresses & survivors[:, None]).any(0)
        if torch.equal(update, survivors):
            return update
        survivors = update


def nms(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The kept boxes, their scores and their indices, or None where a negative score rules the options out."""
    order = (boxes.isfinite().all(1) & scores.isfinite()).nonzero()[:, 0]
    order = order[scores[order].argsort(descending=True, stable=True)]
    labels = torch.zeros_like(order) if labels is None else labels[order]
    labels, by_label = labels.sort(stable=True)
    order = order[by_label]
    boxes, scores = boxes[order], scores[order]
    if options.weighs_scores and bool((scores < 0).any()):
        return None

    rank = torch.arange(len(order), device=boxes.device)
    alive = torch.ones_like(rank, dtype=torch.bool)
    final, pull, mass = scores.clone(), torch.zeros_like(boxes), torch.ones_like(scores)
    for top in range(0, len(order), ROWS):
        rows = slice(top, top + ROWS)
        end = int((labels <= labels[rows][-1]).sum())
        for left in range(top, end, COLUMNS):
            columns = slice(left, min(left + COLUMNS, end))
            x, y = terms.axes(boxes[rows, None].unbind(2), boxes[None, columns].unbind(2))
            paired = (labels[rows, None] == labels[columns]) & (rank[rows, None] < rank[columns])
            iou = torch.where(paired, terms.overlap_of(x, y)[0], 0.0)
            X = suppression.closeness(x, y, iou, options.rule)
            suppresses = options.iou_threshold < X
            if left == top:
                alive[rows] = _find_survivors(suppresses[:, :ROWS], alive[rows])
            acting = alive[rows, None]
            alive[columns] &= ~(suppresses & acting).any(0)
            if options.decay is not None:
                factor = suppression.decay_factor(x, y, iou, options.rule)
                final[columns] *= torch.where(acting, factor, 1.0).prod(0)
            if options.merge_threshold is not None:
                weights = acting * suppression.merge_weight(X, scores[rows, None], scores[columns], options.rule)
                mass[rows] += weights.sum(1)
                pull[rows] += (weights[..., None] * (boxes[columns] - boxes[rows, None])).sum(1)

    boxes = boxes + pull / mass[:, None]
    kept = suppression.high_enough(scores, final, options.rule)
    kept = (kept if options.decay else kept & alive).nonzero()[:, 0]
    kept = kept[order[kept].argsort()]
    kept = kept[final[kept].argsort(descending=True, stable=True)][: options.max_num]
    return boxes[kept], final[kept], order[kept]
