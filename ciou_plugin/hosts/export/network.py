"""A host's detector as a module that a trace turns into a graph, for images of any size or of one."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ciou_plugin.hosts.export.boxes import FinalSteps, Level, ScoredBoxes, as_corners, clipped, joined
from ciou_plugin.hosts.export.images import Pad, Preparation, Resize, size_of
from ciou_plugin.hosts.export.regions import Cascade, pasted
from ciou_plugin.ops.backends.graph import fixed_nms, rows_where


class Network(nn.Module):
    """A model as each adapter describes it. `any_size` and `fixed_shape` are the two forms of file.

    The layers, priors and box coders are the model's own. Only the steps that branch on a count are ours.
    `size` is that of the input before the model padded it.
    """

    model: Any
    preparation: Preparation  # which MMDeploy leaves out of the graph
    layers: Callable[[Tensor], Any]  # from images to a dense head's outputs, or to an R-CNN's features
    levels: Callable[[Any], Iterable[Level]]  # from a dense head's outputs
    proposals: Callable[[Any, Tensor, Tensor], Tensor]  # from an R-CNN's features, the images and `size`
    host_input: Callable[[Tensor], Any]  # 3 x H x W RGB values as the host's predictor runs them, unresized
    final: FinalSteps
    cascade: Cascade | None = None
    mask_threshold = 0.5
    rescales_first = False  # whether the NMS sees boxes in the pixels of the original image
    clips_last = False  # whether detections are clipped to that image, and empty ones dropped
    clips = True  # whether boxes are clipped at any step

    def candidates(self, outputs: Any, images: Tensor, size: Tensor) -> ScoredBoxes:
        if self.cascade is None:
            return joined(level.candidates(size) for level in self.levels(outputs))
        return self.cascade.candidates(outputs, self.proposals(outputs, images, size), size)

    def detect(self, images: Tensor, size: Tensor, scale: Tensor) -> tuple[ScoredBoxes, Tensor | None]:
        """The detections in one normalised image, divided by `scale`, and any masks, each within its box."""
        outputs, scale = self.layers(images), as_corners(scale)
        found = self.candidates(outputs, images, size)
        if self.rescales_first:
            return self.final(found._replace(boxes=found.boxes / scale)), None
        found = self.final(found)
        masks = self.cascade.masks(outputs, found) if self.cascade and self.cascade.for_masks else None
        return found._replace(boxes=found.boxes / scale), masks

    def any_size(self, image: Tensor) -> tuple[Tensor, ...]:
        """From H x W x 3 RGB bytes to the detections in that image."""
        original = image.float().permute(2, 0, 1)[None]
        resized, scale = self.preparation.resized(original)
        inputs, size = self.preparation.normalised(resized), size_of(original)
        # Runtimes are faster where they know the shape.
        inputs = inputs.reshape(1, 3, *self.preparation.input_size or inputs.shape[2:])
        found, masks = self.detect(inputs, size_of(resized), scale)
        if self.clips_last:
            found = found._replace(boxes=clipped(found.boxes, size))
            rows = rows_where(found.larger_than(0))
            found, masks = found.at(rows), None if masks is None else masks[rows]
        if masks is None:
            return tuple(found)
        return *found, pasted(masks, found.boxes, size, self.mask_threshold)

    def fixed_shape(self, images: Tensor, candidates: int, cap: int) -> tuple[Tensor, ...]:
        """From N x 3 x H x W RGB values to `cap` rows for each image, by way of its best `candidates`."""
        levels = self.levels(self.layers(self.preparation.normalised(images)))
        found = joined((level.best_candidates(size_of(images), candidates) for level in levels), axis=1)
        if self.final.least_side >= 0:
            found = found._replace(scores=found.scores * found.larger_than(self.final.least_side))
        return fixed_nms(*found, self.final.options, candidates, cap)

    def fitting(self, width: int, height: int) -> dict[str, Any]:
        """The metadata that says how to fit an image into an input of this size, as the host would."""
        first = self.preparation
        resizes = [step for step in first.steps if isinstance(step, Resize)]
        colors = [step.color for step in first.steps if isinstance(step, Pad)]
        blank = (first.mean + first.std * first.padding.color[0]).flatten().tolist()
        color = colors[0] if colors else blank[::-1] if first.takes_bgr else blank
        return {
            "input_size": [width, height],
            "resize": {
                "keep_ratio": all(each.keep_ratio for each in resizes),
                "interpolation": "bilinear",
                "antialias": any(each.antialias for each in resizes),
            },
            "pad": {"sides": ["right", "bottom"], "color": list(map(round, color))},
            "clip": self.clips and not colors,  # after a Pad step, MMDetection clips to the padded image
        }
