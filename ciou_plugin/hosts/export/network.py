"""A host's detector as a module that a trace turns into a graph, for images of any size or of one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ciou_plugin.data.records import Detections
from ciou_plugin.hosts.export.boxes import FinalSteps, Level, ScoredBoxes, as_corners, clipped, joined, rows_where
from ciou_plugin.hosts.export.images import Pad, Preparation, Resize, size_of
from ciou_plugin.hosts.export.regions import Cascade, pasted
from ciou_plugin.ops.backends.graph import fixed

TRIED_SIZES = ((3, 4), (1, 1), (1, 64), (64, 1))  # a photo's shape, and the extremes


class Network(nn.Module):
    """A model from its normalised input on, as each adapter describes it.

    The layers, priors and box coders are the model's own. Only the steps that branch on a count are ours.
    `size` is that of the input before the model padded it.
    """

    final: FinalSteps
    cascade: Cascade | None = None
    mask_threshold = 0.5
    rescales_first = False  # whether the NMS sees boxes in the pixels of the original image
    clips_last = False  # whether detections are clipped to that image, and empty ones dropped
    clips = True  # whether boxes are clipped at any step

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def layers(self, images: Tensor) -> Any:
        """A dense head's outputs, or an R-CNN's features."""
        raise NotImplementedError

    def levels(self, outputs: Any) -> Iterable[Level]:
        raise NotImplementedError

    def proposals(self, features: Any, images: Tensor, size: Tensor) -> Tensor:
        raise NotImplementedError

    def by_host(self, image: Tensor) -> Detections:
        """What the host's own code finds in 3 x H x W RGB values, which it does not resize."""
        raise NotImplementedError

    def candidates(self, outputs: Any, images: Tensor, size: Tensor) -> ScoredBoxes:
        if self.cascade is None:
            return joined(level.candidates(size) for level in self.levels(outputs))
        return self.cascade.candidates(outputs, self.proposals(outputs, images, size), size)

    def forward(self, images: Tensor, size: Tensor, scale: Tensor) -> tuple[ScoredBoxes, Tensor | None]:
        """One image's detections, divided by `scale`, and any masks, each within its box."""
        outputs, scale = self.layers(images), as_corners(scale)
        found = self.candidates(outputs, images, size)
        if self.rescales_first:
            return self.final(found._replace(boxes=found.boxes / scale)), None
        found = self.final(found)
        masks = self.cascade.masks(outputs, found) if self.cascade and self.cascade.for_masks else None
        return found._replace(boxes=found.boxes / scale), masks


class AnySize(nn.Module):
    """From H x W x 3 RGB bytes to the detections in that image."""

    def __init__(self, preparation: Preparation, network: Network) -> None:
        super().__init__()
        self.preparation, self.network = preparation, network
        resized = (preparation.resized(torch.zeros(1, 3, *size))[0] for size in TRIED_SIZES if preparation.sets_size)
        sizes = [preparation.normalised(images).shape[2:] for images in resized]
        self.long_side = max(sizes[0]) if sizes else None
        self.input_size = sizes[0] if len(set(sizes)) == 1 else None  # runtimes are faster where all images get one

    def fitting(self, width: int, height: int) -> dict[str, Any]:
        """The metadata that says how to fit an image into an input of this size, as the host would."""
        first = self.preparation
        resizes = [step for step in first.steps if isinstance(step, Resize)]
        colors = [step.color for step in first.steps if isinstance(step, Pad)]
        blank = (first.mean + first.std * first.padding.color[0]).flatten().tolist()
        color = colors[0] if colors else blank[::-1] if first.takes_bgr else blank
        keep_ratio, antialias = all(each.keep_ratio for each in resizes), any(each.antialias for each in resizes)
        return {
            "input_size": [width, height],
            "resize": {"keep_ratio": keep_ratio, "interpolation": "bilinear", "antialias": antialias},
            "pad": {"sides": ["right", "bottom"], "color": [round(value) for value in color]},
            "clip": self.network.clips and not colors,  # after a Pad step, MMDetection clips to the padded image
        }

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        original = image.float().permute(2, 0, 1)[None]
        resized, scale = self.preparation.resized(original)
        inputs, size = self.preparation.normalised(resized), size_of(original)
        found, masks = self.network(inputs.reshape(1, 3, *self.input_size or inputs.shape[2:]), size_of(resized), scale)
        if self.network.clips_last:
            found = found._replace(boxes=clipped(found.boxes, size))
            rows = rows_where(found.larger_than(0))
            found, masks = found.at(rows), None if masks is None else masks.index_select(0, rows)
        if masks is None:
            return tuple(found)
        return *found, pasted(masks, found.boxes, size, self.network.mask_threshold)


class FixedShape(nn.Module):
    """From N x 3 x H x W RGB values to `cap` rows for each image, by way of its best `candidates`."""

    def __init__(self, whole: AnySize, candidates: int, cap: int) -> None:
        super().__init__()
        self.preparation, self.network = whole.preparation, whole.network
        self.candidates, self.cap = candidates, cap

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        network, final = self.network, self.network.final
        levels = network.levels(network.layers(self.preparation.normalised(images)))
        found = joined((level.best_candidates(size_of(images), self.candidates) for level in levels), axis=1)
        if final.least_side >= 0:
            found = found._replace(scores=found.scores * found.larger_than(final.least_side))
        return fixed.nms(*found, final.options, self.candidates, self.cap)
