"""The operations in plain torch, for any device, for tracing and for higher derivatives.

Each other back end has functions with the same names, arguments and results: `loss`, `overlap` and `nms`.
"""

from typing import Any

import torch
from torch import Tensor

from ciou_plugin.ops.backends.binding import bind
from ciou_plugin.ops.geometry import penalties, terms
from ciou_plugin.ops.geometry.loss import loss_axis, loss_of, similarity
from ciou_plugin.ops.loss_table import KINDS, Settings
from ciou_plugin.ops.options import NMSOptions

# The kind, settings, mean, scale and total of `loss`. A named tuple would take longer to build.
LossOptions = tuple[str, Settings, Tensor | float | None, float, bool]
LossResult = tuple[Tensor, Tensor | None, Any, Any]
Kept = tuple[Tensor, Tensor, Tensor]

PENALTIES = {kind: getattr(penalties, f"{kind}_penalty") for kind in KINDS}
ROWS, COLUMNS = 512, 4096  # of a tile of the NMS's matrix; its first ROWS columns are its own rows
IN_TORCH = bind()


def _axes(pred: Tensor, target: Tensor) -> tuple[terms.Axis, terms.Axis]:
    """Of boxes whose four edges lie along the first dimension. Each operation serves x and y at once."""
    lengths = [each.unbind() for each in loss_axis(*pred.split(2), *target.split(2))]
    return terms.Axis(*[each[0] for each in lengths]), terms.Axis(*[each[1] for each in lengths])


def loss(pred: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, grad: bool) -> LossResult:
    """Each row's loss times its weight and `scale`, or their `total`. Boxes are (N, 4), weights (N,) or (N, 4).

    Next comes the gradient, which only a kernel gives. If rows are weighed by a running `mean` of S, the last
    two results are the sum of S over the rows that have a weight and are finite, and their number.
    """
    kind, settings, mean, scale, total = options
    pred, target, used = pred.t().contiguous(), target.t().contiguous(), None
    if weight is not None:
        weight = weight if weight.ndim == 1 else weight.mean(1)
        used, zero = weight != 0, pred.new_zeros(())  # other rows may hold NaN, which a product with 0 would keep
        pred, target = torch.where(used, pred, zero), torch.where(used, target, zero)
        weight = torch.where(used, weight, zero) if weight.requires_grad else weight
    rows, iou = loss_of(*_axes(pred, target), PENALTIES[kind], settings)
    sum_of_s = counted = None
    if mean is not None:
        sound = rows >= 0 if used is None else used & (rows >= 0)
        sum_of_s, counted = torch.where(sound, 1 - iou.detach(), 0).sum(), sound.sum()
        rows = rows * penalties.focus(iou, mean)
    if weight is not None:
        rows = rows * weight
    return (rows.sum() if total else rows) * scale, None, sum_of_s, counted


def overlap(first: Tensor, second: Tensor, kind: str, settings: Settings) -> Tensor:
    """The similarity of each box in `first` to each in `second`."""
    x, y = _axes(first.t().contiguous()[:, :, None], second.t().contiguous()[:, None])
    return similarity(x, y, PENALTIES[kind], settings)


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


def nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, options: NMSOptions) -> Kept | None:
    """The kept boxes, their scores and their indices, or None where a negative score rules the options out.

    This is the paper's matrix iteration, run on one tile at a time so that memory is bounded.
    """
    order = (boxes.isfinite().all(1) & scores.isfinite()).nonzero()[:, 0]
    order = order[scores[order].argsort(descending=True, stable=True)]
    labels = torch.zeros_like(order) if labels is None else labels[order]
    labels, by_label = labels.sort(stable=True)
    order = order[by_label]
    edges, scores = boxes[order].T.contiguous(), scores[order]
    if options.weighs_scores and (scores < 0).any():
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
            if left == top:  # rounds until nothing changes. Each one decides another box
                candidates = alive[rows].clone()
                while not torch.equal(update := candidates * matrix.spared(alive[rows])[:ROWS], alive[rows]):
                    alive[rows] = update
            alive[columns] *= matrix.spared(alive[rows])
            if options.decay is not None:
                final[columns] *= matrix.decay(alive[rows])
            if options.merge_threshold is not None:
                offsets, weights = matrix.merge(scores[rows], scores[columns])
                pull[:, rows] += offsets
                mass[rows] += weights

    boxes = (edges + alive * pull / mass).T
    kept = IN_TORCH.high_enough(scores, final, options.rule)
    kept = (kept if options.decay else kept & (alive > 0)).nonzero()[:, 0]
    kept = kept[order[kept].argsort()]
    kept = kept[final[kept].argsort(descending=True, stable=True)][: options.rule.max_num]
    return boxes[kept].contiguous(), final[kept], order[kept]
