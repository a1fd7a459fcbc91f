"""Resizing, padding and normalising N x 3 x H x W images in a graph. Sizes are a height and a width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def size_of(images: Tensor) -> Tensor:
    return torch._shape_as_tensor(images)[-2:]


def floored(values: Tensor) -> Tensor:
    """OpenVINO fuses a cast, or a division of integers, with its neighbours and so keeps the fraction."""
    return values.floor().long()


def _rounded(size: Tensor) -> Tensor:
    return floored((size + 0.5).clamp(min=1))


@dataclass(frozen=True)
class Resize:
    """Bilinear, to `size` or by `factors`. With `keep_ratio` these bound the longer and the shorter side."""

    size: Sequence[int] | None = None
    factors: Sequence[float] | None = None
    keep_ratio: bool = False
    antialias: bool = False  # as in Pillow, and not in OpenCV

    def __call__(self, images: Tensor) -> Tensor:
        old = size_of(images).float()
        new = torch.tensor(self.size) if self.size else _rounded(old * torch.tensor(self.factors))
        if self.keep_ratio:
            new = _rounded(torch.min(old * new.max() / old.max(), old * new.min() / old.min()))
        if self.antialias:
            narrow = _filter_first_axis(images.transpose(0, 3), new[1])
            return _filter_first_axis(narrow.transpose(0, 2), new[0]).permute(3, 1, 0, 2)
        return (functional.interpolate(images, tuple(new), mode="bilinear") + 0.5).floor()


def _filter_first_axis(values: Tensor, count: Any) -> Tensor:
    """A triangular filter that widens as the image shrinks. OpenVINO ignores that option of ONNX's Resize."""
    old = torch._shape_as_tensor(values)[0].float()
    centres = (torch.arange(count).float()[:, None] + 0.5) * (old / count) - 0.5
    reach = (old / count).clamp(min=1)
    taps = (centres - reach).ceil() + torch.arange(floored(2 * reach + 1)).float()  # type: ignore[call-overload]
    inside = torch.min(taps.relu(), old - 1)
    weights = (1 - (taps - centres).abs() / reach).relu() * (taps == inside)
    read = values.flatten(1).index_select(0, floored(inside).flatten()).view(*taps.shape, -1)
    mean = (weights / weights.sum(1, keepdim=True))[:, None] @ read
    return (mean + 0.5).floor().view(-1, *values.shape[1:])


@dataclass(frozen=True)
class Pad:
    """At the right and the bottom: to at least `size`, or to a square, and then to a multiple of `divisor`."""

    size: Sequence[int] | None = None
    square: bool = False
    divisor: int = 1
    color: Sequence[float] = (0.0, 0.0, 0.0)

    def __call__(self, images: Tensor) -> Tensor:
        old, color = size_of(images), torch.tensor(self.color).view(3, 1, 1)
        new = torch.max(old, old.max() if self.square else torch.tensor(self.size or (1, 1)))
        down, across = floored((new + (self.divisor - 0.5)) / self.divisor) * self.divisor - old
        if len(set(self.color)) == 1:
            return functional.pad(images, (0, across, 0, down), value=self.color[0])
        return functional.pad(images - color, (0, across, 0, down)) + color


@dataclass(frozen=True)
class Preparation:
    """What a host does to an RGB image: its pipeline's `steps`, and then what its model does first."""

    steps: Sequence[Resize | Pad]
    takes_bgr: bool
    mean: Tensor  # 3 x 1 x 1, in the model's order of channels
    std: Tensor
    padding: Pad  # of the normalised image

    @property
    def sets_size(self) -> bool:
        return any(isinstance(step, Resize) and step.size for step in self.steps)

    def resized(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The images after the steps, and how many times as high and as wide their contents have become."""
        scale = torch.ones(2)
        for step in self.steps:
            before, images = size_of(images), step(images)
            if isinstance(step, Resize):
                scale = scale * size_of(images) / before
        return images, scale

    def normalised(self, images: Tensor) -> Tensor:
        images = images.index_select(1, torch.tensor([2, 1, 0])) if self.takes_bgr else images
        return self.padding((images - self.mean) / self.std)
