"""The second stage of an R-CNN in a graph: features for regions, and masks pasted into the image."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.ops import roi_align

from ciou_plugin.hosts.export.boxes import Decoder, ScoredBoxes, above
from ciou_plugin.hosts.export.images import floored, triangle
from ciou_plugin.ops.backends.graph import rows_where, with_spare

PASTED_PARTS = 8  # masks are floats until they are thresholded, so only this fraction of them is at a time

Head = Callable[[Any, Tensor], Any]  # from the features and some boxes to a row of outputs for each box


class Cascade(NamedTuple):
    """The heads after the RPN. A standard R-CNN is a cascade of one."""

    for_boxes: Sequence[tuple[Head, Decoder]]  # each head gives scores and deltas
    activation: Callable[[Tensor], Tensor]  # from the heads' mean score to probabilities, the background last
    threshold: float
    for_masks: Sequence[Head]  # each gives logits

    def candidates(self, features: Any, boxes: Tensor, size: Tensor) -> ScoredBoxes:
        by_stage: list[Any] = []
        for head, decoder in self.for_boxes:
            scores, deltas = head(features, with_spare(boxes))
            by_stage.append(scores)
            if len(by_stage) < len(self.for_boxes):
                labels = self.activation(scores)[:, :-1].argmax(1)[:-1]
                boxes = decoder(boxes, _of_class(deltas.unflatten(1, (-1, 4)), labels), size)
        scores = self.activation(sum(by_stage) / len(by_stage))
        rows, labels, scores = above(scores[:-1, :-1], self.threshold)
        boxes = boxes[rows]
        if deltas is not None:
            boxes = decoder(boxes, _of_class(deltas.unflatten(1, (-1, 4)), labels, rows), size)
        return ScoredBoxes(boxes, scores, labels)

    def masks(self, features: Any, found: ScoredBoxes) -> Tensor:
        """Each detection's probabilities within its box."""
        boxes = with_spare(found.boxes)
        total: Any = sum(_of_class(head(features, boxes), found.labels).sigmoid() for head in self.for_masks)
        return total / len(self.for_masks)


def _of_class(outputs: Tensor, labels: Tensor, rows: Tensor | None = None) -> Tensor:
    """From (N, classes, ...) the outputs for these labels, in these rows or the first. One class serves all."""
    classes = int(outputs.shape[1])
    if rows is None:
        rows = torch.ones_like(labels).cumsum(0) - 1
    return outputs.flatten(0, 1)[rows * classes + labels if classes > 1 else rows]


def as_rois(boxes: Tensor) -> Tensor:
    """With the image's number in the batch before each box."""
    return torch.cat([torch.zeros_like(boxes[:, :1]), boxes], 1)


def pooled(features: Sequence[Tensor], layers: Sequence[Any], boxes: Tensor, levels: Tensor) -> Tensor:
    """RoIAlign of each box on its own level. `layers` are either host's RoIAlign modules, one for each level."""
    rois, parts = as_rois(boxes), []
    rows = [rows_where(levels == level) for level in range(len(layers))]
    for maps, layer, own in zip(features, layers, rows, strict=False):  # there may be more features than levels
        settings = layer.output_size, layer.spatial_scale, max(layer.sampling_ratio, 0), layer.aligned
        parts.append(roi_align(maps, with_spare(rois[own]), *settings)[:-1])
    return torch.cat(parts)[torch.cat(rows).argsort()]


def pasted(masks: Tensor, boxes: Tensor, size: Tensor, threshold: float) -> Tensor:
    """(N, M, M) probabilities stretched over their boxes, as (N, H, W) booleans.

    Bilinear sampling on an axis-aligned grid is a product of three matrices, which needs no (N, H, W, 2) grid.
    """

    def weights(start: Tensor, end: Tensor, pixels: Any, cells: int) -> Tensor:
        return triangle((torch.arange(pixels).float() + 0.5 - start) / (end - start) * cells, cells)

    def paste(rows: slice) -> Tensor:
        x1, y1, x2, y2 = with_spare(boxes[rows]).split(1, 1)
        down, across = weights(y1, y2, size[0], int(masks.shape[1])), weights(x1, x2, size[1], int(masks.shape[2]))
        return (down @ with_spare(masks[rows]) @ across.transpose(1, 2) >= threshold)[:-1]

    count = torch._shape_as_tensor(boxes)[:1]
    ends = floored(count.float() * torch.linspace(0, 1, PASTED_PARTS + 1)).unbind()
    return torch.cat([paste(slice(start, end)) for start, end in pairwise(ends)])
