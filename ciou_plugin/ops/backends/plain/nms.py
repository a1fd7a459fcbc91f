"""The NMS as the paper's matrix iteration, run on one tile at a time so that memory is bounded."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ciou_plugin.ops.geometry import suppression, terms
from ciou_plugin.ops.options import NMSOptions

ROWS, COLUMNS = 512, 4096  # of a tile; its first ROWS columns are its own rows
IN_TORCH = SimpleNamespace(**vars(terms) | vars(suppression))


class Matrix:
    """The paper's matrix X, with a row for each earlier box and a column for each later one.

    `rows` and `columns` are (4, ..., N) edges, and only the `paired` entries count. `alive` is 1 for each
    row that survives, and otherwise 0. The ONNX file of fixed shapes runs this with its own `geometry`.
    """

    def __init__(self, rows: Tensor, columns: Tensor, paired: Tensor, rule: Any, geometry: Any = IN_TORCH) -> None:
        self.rows, self.columns = rows[..., None].unbind(), columns[..., None, :].unbind()
        self.rule, self.geometry, self.axes = rule, geometry, geometry.axes(self.rows, self.columns)
        self.iou = geometry.where(paired, geometry.overlap_of(*self.axes)[0], 0.0)
        self.X = geometry.closeness(*self.axes, self.iou, rule)
        self.suppresses = (rule.iou_threshold < self.X).float()

    def spared(self, alive: Tensor) -> Tensor:
        """One round of Cluster-NMS: 1 for each column that no survivor suppresses, and otherwise 0."""
        return (1 - alive[..., None, :].float() @ self.suppresses).relu().squeeze(-2)

    def decay(self, alive: Tensor) -> Tensor:
        """What the survivors multiply each column's score by."""
        factor, acting = self.geometry.decay_factor(*self.axes, self.iou, self.rule), alive[..., None]
        return (factor * acting + (1 - acting)).prod(-2)

    def merge(self, row_scores: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, the weighted sum of the columns' offsets from it, and the sum of the weights."""
        weights = self.geometry.merge_weight(self.X, row_scores[..., None], scores[..., None, :], self.rule)
        pulls = [(weights * (to - at)).sum(-1) for at, to in zip(self.rows, self.columns, strict=True)]
        return torch.stack(pulls), weights.sum(-1)


def _find_survivors(matrix: Matrix, candidates: Tensor) -> Tensor:
    """Rounds until nothing changes. Each one decides another box."""
    alive = candidates
    while not torch.equal(update := candidates * matrix.spared(alive)[:ROWS], alive):
        alive = update
    return alive


def nms(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The kept boxes, their scores and their indices, or None where a negative score rules the options out."""
    order = (boxes.isfinite().all(1) & scores.isfinite()).nonzero()[:, 0]
    order = order[scores[order].argsort(descending=True, stable=True)]
    labels = torch.zeros_like(order) if labels is None else labels[order]
    labels, by_label = labels.sort(stable=True)
    order = order[by_label]
    edges, scores = boxes[order].T.contiguous(), scores[order]
    if options.weighs_scores and bool((scores < 0).any()):
        return None

    rank = torch.arange(len(order), device=boxes.device)
    alive, mass = torch.ones_like(scores), torch.ones_like(scores)
    final, pull = scores.clone(), torch.zeros_like(edges)
    for top in range(0, len(order), ROWS):
        rows = slice(top, top + ROWS)
        end = int((labels <= labels[rows][-1]).sum())
        for left in range(top, end, COLUMNS):
            columns = slice(left, min(left + COLUMNS, end))
            paired = (labels[rows, None] == labels[columns]) & (rank[rows, None] < rank[columns])
            matrix = Matrix(edges[:, rows], edges[:, columns], paired, options.rule)
            if left == top:
                alive[rows] = _find_survivors(matrix, alive[rows])
            alive[columns] *= matrix.spared(alive[rows])
            if options.decay is not None:
                final[columns] *= matrix.decay(alive[rows])
            if options.merge_threshold is not None:
                offsets, weights = matrix.merge(scores[rows], scores[columns])
                pull[:, rows] += offsets
                mass[rows] += weights

    boxes = (edges + alive * pull / mass).T
    kept = suppression.high_enough(scores, final, options.rule)
    kept = (kept if options.decay else kept & (alive > 0)).nonzero()[:, 0]
    kept = kept[order[kept].argsort()]
    kept = kept[final[kept].argsort(descending=True, stable=True)][: options.max_num]
    return boxes[kept].contiguous(), final[kept], order[kept]
