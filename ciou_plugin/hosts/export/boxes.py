"""From a head's scores to its detections, in a graph."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ciou_plugin.hosts.export import MOST_CANDIDATES
from ciou_plugin.ops.backends.graph import rows_where, with_spare
from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import NMSOptions


class ScoredBoxes(NamedTuple):
    """Candidates or detections."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def at(self, rows: Tensor) -> "ScoredBoxes":
        return ScoredBoxes(*(column[rows] for column in self))

    def larger_than(self, side: float) -> Tensor:
        return (self.boxes[..., 2:] - self.boxes[..., :2]).amin(-1) > side


class FinalSteps(NamedTuple):
    """What a host does with its candidates: it drops small boxes, runs the NMS, and takes `[:cap]`."""

    options: NMSOptions
    cap: int | None = None
    least_side: float = -1

    def __call__(self, found: ScoredBoxes) -> ScoredBoxes:
        if self.least_side >= 0:
            found = found.at(rows_where(found.larger_than(self.least_side)))
        boxes, scores, keep = suppress(*found, self.options)
        return ScoredBoxes(boxes[: self.cap], scores[: self.cap], found.labels[keep[: self.cap]])


class Decoder(NamedTuple):
    """A host's own decoding of priors and deltas, for any number of them."""

    decode: Callable[[Tensor, Tensor], Tensor]
    clips: bool = False

    def __call__(self, priors: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
        boxes = self.decode(with_spare(priors), with_spare(deltas))[:-1]
        return clipped(boxes, size) if self.clips else boxes


class Level(NamedTuple):
    """A dense head's outputs on one feature map, with a row for each prior of each image in turn."""

    priors: Tensor  # of one image
    deltas: Tensor
    decoder: Decoder
    scores: Tensor  # a column for each class
    threshold: float
    limit: int | None = None  # the most scores that go on, as `above` counts
    factor: Tensor | None = None  # one column, which multiplies the scores that went on
    classes: Tensor | None = None  # with these, `scores` is one column, and a row's label is its highest class

    def candidates(self, size: Tensor) -> ScoredBoxes:
        """All that the host takes from one image."""
        rows, labels, scores = above(self.scores, self.threshold, self.limit)
        return self._decoded(size, rows, rows, labels, scores)

    def best_candidates(self, size: Tensor, count: int) -> ScoredBoxes:
        """The same number for each image, as (images, N), with the score 0 where too few pass the threshold."""
        anchors, classes = int(self.priors.shape[0]), int(self.scores.shape[1])
        images = int(self.scores.shape[0]) // anchors
        count = count if self.factor is None else MOST_CANDIDATES  # the factor changes their order
        count = min(count, anchors * classes, self.limit if self.limit and self.limit > 0 else count)
        starts = torch.arange(images)[:, None] * anchors
        # Only the priors with the highest scores can hold the best of all, so the others are not sorted.
        own = self.scores.amax(1).view(images, -1).topk(min(count, anchors)).indices
        scores, places = self.scores[(own + starts).flatten()].view(images, -1).topk(count)
        labels = places.fmod(classes)
        own = own.gather(1, (places - labels).div(classes, rounding_mode="trunc"))
        columns = own, own + starts, labels, scores * (scores > self.threshold)
        found = self._decoded(size, *(column.flatten() for column in columns))
        return ScoredBoxes(*(column.unflatten(0, (images, count)) for column in found))

    def _decoded(self, size: Tensor, priors: Tensor, rows: Tensor, labels: Tensor, scores: Tensor) -> ScoredBoxes:
        if self.factor is not None:
            scores = scores * self.factor.view(-1).gather(0, rows)
        if self.classes is not None:
            labels = with_spare(self.classes[rows]).argmax(1)[:-1]
        boxes = self.decoder(self.priors[priors], self.deltas[rows], size)
        return ScoredBoxes(boxes, scores, labels)


def joined(levels: Iterable[ScoredBoxes], axis: int = 0) -> ScoredBoxes:
    return ScoredBoxes(*(torch.cat(columns, axis) for columns in zip(*levels, strict=True)))


def by_anchor(maps: Tensor, width: int) -> Tensor:
    """(images, anchors · width, H, W) as a row for each anchor."""
    return maps.permute(0, 2, 3, 1).reshape(-1, width)


def above(scores: Tensor, threshold: float, count: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, classes and values of the (N, C) probabilities that pass.

    With `count` they are sorted, and cut as `[:count]` cuts, for a negative count too.
    """
    rows, labels = (scores > threshold).nonzero().unbind(1)
    values = scores.reshape(-1).gather(0, rows * int(scores.shape[1]) + labels)
    if count is None:
        return rows, labels, values
    total, limit = torch._shape_as_tensor(values), torch.tensor([count])
    wanted: Any = torch.min(total, limit) if count >= 0 else torch.max(total + limit, torch.tensor([0]))
    order = torch.cat([values, torch.tensor([-1.0])]).topk((wanted + 1)[0]).indices[:-1]  # as in `with_spare`
    return rows[order], labels[order], values[order]


def as_corners(size: Tensor) -> Tensor:
    """A height and a width as x, y, x, y."""
    return size[[1, 0, 1, 0]].float()


def clipped(boxes: Tensor, size: Tensor) -> Tensor:
    return torch.min(boxes.relu(), as_corners(size))
