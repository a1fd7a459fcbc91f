"""From a head's scores to its detections, in a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import NMSOptions


class Found(NamedTuple):
    """One image's candidates or detections."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def where(self, wanted: Tensor) -> Found:
        rows = rows_where(wanted)
        return Found(*(column.index_select(0, rows) for column in self))

    def larger_than(self, side: float) -> Found:
        sides = self.boxes[:, 2:] - self.boxes[:, :2]
        return self.where((sides[:, 0] > side) & (sides[:, 1] > side))

    def first(self, count: int | None) -> Found:
        return Found(*(column[:count] for column in self))

    def after_nms(self, options: NMSOptions, class_agnostic: bool = False) -> Found:
        boxes, scores, keep = suppress(self.boxes, self.scores, None if class_agnostic else self.labels, options)
        return Found(boxes, scores, self.labels.index_select(0, keep))


def joined(levels: Iterable[Found]) -> Found:
    return Found(*map(torch.cat, zip(*levels, strict=True)))


def rows_where(wanted: Tensor) -> Tensor:
    return wanted.nonzero().view(-1)


def by_anchor(maps: Tensor, width: int) -> Tensor:
    """One image's (1, anchors · width, H, W) as a row for each anchor."""
    return maps.permute(0, 2, 3, 1).reshape(-1, width)


def with_spare(rows: Tensor) -> Tensor:
    """One more row, to be dropped afterwards, so that no layer or reshape ever meets an empty tensor."""
    return torch.cat([rows, rows.new_zeros(1, *map(int, rows.shape[1:]))])


def best(values: Tensor, count: int) -> Tensor:
    """The places of the highest probabilities, falling: what `[:count]` leaves, for a negative count too."""
    total, limit = torch._shape_as_tensor(values), torch.tensor([count])
    wanted = torch.min(total, limit) if count >= 0 else torch.max(total + limit, torch.tensor([0]))
    return torch.cat([values, torch.tensor([-1.0])]).topk((wanted + 1)[0])[1][:-1]  # type: ignore[arg-type]


def above(scores: Tensor, threshold: float, count: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, classes and values of the (N, C) scores that pass, or of the best `count` of those."""
    rows, labels = (scores > threshold).nonzero().unbind(1)
    values = scores.reshape(-1).gather(0, rows * int(scores.shape[1]) + labels)
    if count is None:
        return rows, labels, values
    order = best(values, count)
    return rows.gather(0, order), labels.gather(0, order), values.gather(0, order)


def deltas_of(deltas: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """Those regions' four deltas for those classes, whether the regression is class-agnostic or not."""
    classes = int(deltas.shape[1]) // 4
    if classes == 1:
        return deltas.index_select(0, rows)
    return deltas.reshape(-1, 4).index_select(0, rows * classes + labels)


def decoded(decode: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor) -> Tensor:
    """A host's own decoding of priors and deltas, for any number of them."""
    return decode(with_spare(first), with_spare(second))[:-1]


def as_corners(size: Tensor) -> Tensor:
    """A height and a width as x, y, x, y."""
    return size.index_select(0, torch.tensor([1, 0, 1, 0])).float()


def clipped(boxes: Tensor, size: Tensor) -> Tensor:
    return torch.min(boxes.relu(), as_corners(size))
