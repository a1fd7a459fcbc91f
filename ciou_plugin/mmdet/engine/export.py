"""An MMDetection model with its test pipeline, as one module that a trace turns into a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmcv import transforms as basic
from mmdet.datasets import transforms as stock
from mmdet.models.data_preprocessors import DetDataPreprocessor
from mmengine import Config
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn

from ciou_plugin.hosts.export import known_base, pixels, refusal
from ciou_plugin.hosts.export.boxes import as_corners
from ciou_plugin.hosts.export.regions import pasted
from ciou_plugin.mmdet.engine import data
from ciou_plugin.mmdet.engine.export_heads import Network

LOADERS = (basic.LoadImageFromFile, stock.LoadImageFromNDArray)
RESIZES, PADS = (basic.Resize, stock.Resize), (basic.Pad, stock.Pad)
WITHOUT_EFFECT = (basic.LoadAnnotations, stock.LoadAnnotations, stock.LoadPanopticAnnotations, stock.PackDetInputs)
EXTREME_SIZES = ((1, 1), (1, 64), (64, 1))
USUAL_STEPS = "test with a bilinear Resize and a constant Pad alone, and normalise in the data_preprocessor"


def traceable(cfg: Config, model: Any) -> nn.Module:
    if (cfg.get("test_cfg") or {}).get("fp16"):
        raise refusal("it is tested in half precision", "add --cfg-options test_cfg.fp16=False")
    steps = basic.Compose(data.leaves(data.test_loader(cfg).dataset)[0].pipeline).transforms
    return _EndToEnd(model.cpu().eval(), steps).eval()


class _EndToEnd(nn.Module):
    def __init__(self, model: Any, steps: Sequence[Any]) -> None:
        super().__init__()
        self.network, self.preprocessor = Network(model), model.data_preprocessor
        known_base(self.preprocessor, ["forward"], (DetDataPreprocessor, ImgDataPreprocessor))
        for step in steps:
            _check(step)
        self.steps = [step for step in steps if type(step) in RESIZES + PADS]
        self.is_uint8 = not any(getattr(step, "to_float32", False) for step in steps)
        self.fixed_size, self.has_masks = self._fixed_size(), getattr(model, "with_mask", False)

    def _fixed_size(self) -> tuple[int, ...] | None:
        """The network's input size where all images get one, as runtimes are then faster."""
        if not any(type(step) in RESIZES and step.scale for step in self.steps):
            return None
        sizes = {tuple(self._prepare(torch.zeros(3, *size))[0].shape[1:]) for size in EXTREME_SIZES}
        return sizes.pop() if len(sizes) == 1 else None

    def _prepare(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The network's input, and the pipeline's `img_shape` and `scale_factor`. The host's steps see BGR."""
        scale = torch.ones(4)
        for step in self.steps:
            before = pixels.size_of(image)
            if type(step) in PADS:
                fill = torch.from_numpy(_fill(step, self.is_uint8)[::-1].copy()).float().view(3, 1, 1)
                image = pixels.pad(image.float() - fill, _padded_size(step, before)) + fill
                continue
            size = _resized_size(step, before)
            scale = as_corners(size) / as_corners(before)
            if step.backend == "pillow":
                image = pixels.resize_like_pillow(image, size)
            else:
                image = pixels.resize_like_opencv(image, size, self.is_uint8)
        size, last = pixels.size_of(image), self.preprocessor
        image = (image if last._channel_conversion else image.index_select(0, torch.tensor([2, 1, 0]))).float()
        if last._enable_normalize:
            image = (image - last.mean) / last.std
        if last.pad_size_divisor > 1:
            image = pixels.pad(image, pixels.round_up(size, last.pad_size_divisor), float(last.pad_value))
        return image, size, scale

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        image = image.permute(2, 0, 1)
        prepared, size, scale = self._prepare(image)
        found, masks = self.network(prepared.reshape(1, 3, *self.fixed_size or prepared.shape[1:]), size, scale)
        if masks is None:
            return tuple(found)
        return *found, pasted(masks, found.boxes, pixels.size_of(image), self.network.mask_threshold)


def _check(step: Any) -> None:
    def refuse(what: str) -> None:
        raise refusal(f"its test pipeline has {type(step).__name__}{what}, which has no graph", USUAL_STEPS)

    if type(step) not in LOADERS + RESIZES + PADS + WITHOUT_EFFECT:
        refuse("")
    if type(step) in LOADERS and step.color_type not in ("color", "color_ignore_orientation"):
        raise refusal(f"it loads images as {step.color_type!r}, and the file takes 8-bit RGB", "train it on those")
    if type(step) in RESIZES and step.interpolation != "bilinear":
        refuse(f" with interpolation={step.interpolation!r}")
    if type(step) in PADS and step.padding_mode != "constant":
        refuse(f" with padding_mode={step.padding_mode!r}")


def _resized_size(step: Any, size: Tensor) -> Tensor:
    if step.scale:
        wanted = torch.tensor(step.scale[::-1])
    else:
        wanted = pixels.rounded(size.double() * pixels.doubles(*step.scale_factor[::-1]))
    if not step.keep_ratio:
        return wanted
    (short, long), (most_short, most_long) = pixels.short_and_long(size), pixels.short_and_long(wanted)
    return pixels.rounded(size.double() * torch.min(most_long / long, most_short / short))


def _padded_size(step: Any, size: Tensor) -> Tensor:
    if step.pad_to_square:
        size = torch.max(size[:1], size[1:]).repeat(2)
    if step.size_divisor is not None:
        return pixels.round_up(size, step.size_divisor)
    return size if step.size is None else torch.tensor(step.size[::-1])


def _fill(step: Any, is_uint8: bool) -> np.ndarray:
    """The host is asked, as it reads an integer as a grey and a float as a blue."""
    dot = np.zeros((1, 1, 3), np.uint8 if is_uint8 else np.float32)
    return basic.Pad(size=(2, 2), pad_val=step.pad_val)({"img": dot})["img"][1, 1]
