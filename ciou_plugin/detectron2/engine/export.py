"""A Detectron2 model with its test mapper, as one module that a trace turns into a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as stock
from PIL.Image import Resampling
from torch import Tensor, nn

from ciou_plugin.detectron2.config.base import Detectron2Config
from ciou_plugin.detectron2.engine.export_heads import Network
from ciou_plugin.hosts.export import known_base, pixels, refusal
from ciou_plugin.hosts.export.boxes import as_corners, clipped, rows_where
from ciou_plugin.hosts.export.regions import pasted

MASK_THRESHOLD = 0.5  # that of `detector_postprocess`, which no config sets
USUAL_STEPS = "test with a bilinear ResizeShortestEdge or Resize to one size"


def traceable(config: Detectron2Config, model: Any) -> nn.Module:
    if config.settings().tta:
        raise refusal("test-time augmentation has no graph", "add --cfg-options TEST.AUG.ENABLED=False")
    mapper = config.build_mapper(training=False)
    known_base(mapper, ["__call__"], [DatasetMapper])
    if mapper.image_format not in ("RGB", "BGR"):
        raise refusal(f"it reads images as {mapper.image_format!r}, and the file takes 8-bit RGB", "train it on those")
    return _EndToEnd(model.cpu().eval(), mapper.augmentations.augs, mapper.image_format == "BGR").eval()


class _EndToEnd(nn.Module):
    def __init__(self, model: Any, steps: Sequence[Any], takes_bgr: bool) -> None:
        super().__init__()
        for step in steps:
            _check(step)
        self.network, self.takes_bgr = Network(model), takes_bgr
        self.has_masks = hasattr(model, "roi_heads") and model.roi_heads.mask_on
        self.steps = [step for step in steps if type(step) is stock.Resize or any(step.short_edge_length)]

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        image = image.permute(2, 0, 1)
        original = pixels.size_of(image)
        for step in self.steps:
            image = pixels.resize_like_pillow(image, _resized_size(step, pixels.size_of(image)))
        size = pixels.size_of(image)
        image = image.index_select(0, torch.tensor([2, 1, 0])) if self.takes_bgr else image
        found, masks = self.network(image.float(), size)

        boxes = clipped(found.boxes * (as_corners(original) / as_corners(size)), original)
        rows = rows_where((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))
        boxes, scores, labels = (column.index_select(0, rows) for column in found._replace(boxes=boxes))
        if masks is None:
            return boxes, scores, labels
        return boxes, scores, labels, pasted(masks.index_select(0, rows), boxes, original, MASK_THRESHOLD)


def _check(step: Any) -> None:
    name = type(step).__name__
    if type(step) not in (stock.ResizeShortestEdge, stock.Resize):
        raise refusal(f"its test mapper has {name}, which has no graph", USUAL_STEPS)
    if step.interp != Resampling.BILINEAR:
        raise refusal(f"the {name} of its test mapper is not bilinear", USUAL_STEPS)
    if len(set(getattr(step, "short_edge_length", ()))) > 1:
        raise refusal(f"the {name} of its test mapper picks a size at random", USUAL_STEPS)


def _resized_size(step: Any, size: Tensor) -> Tensor:
    if type(step) is stock.Resize:
        return torch.tensor(list(step.shape))
    wanted, most = pixels.doubles(step.short_edge_length[0]), pixels.doubles(step.max_size)
    short, long = pixels.short_and_long(size)
    long = wanted / short * long
    sides = pixels.rounded(torch.cat([wanted, long]) * torch.min(most / long, pixels.doubles(1)))
    return sides.gather(0, (size > short.long()).long())
