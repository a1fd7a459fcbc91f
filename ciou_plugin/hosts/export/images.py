"""Resizing, padding and normalising N x 3 x H x W images in a graph. Sizes are a height and a width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

TRIED_SIZES = ((3, 4), (1, 1), (1, 64), (64, 1))  # a photo's shape, and the extremes


def size_of(images: Tensor) -> Tensor:
    return torch._shape_as_tensor(images)[-2:]


def floored(values: Tensor) -> Tensor:
    """OpenVINO fuses a cast, or a division of integers, with its neighbours and so keeps the fraction."""
    return values.floor().long()


def _whole(values: Tensor) -> Tensor:
    """Rounded as the hosts round, with a half going up."""
    return (values + 0.5).floor()


@dataclass(frozen=True)
class Resize:
    """Bilinear, to `size` or by `factors`. With `keep_ratio` these bound the longer and the shorter side."""

    size: Sequence[int] | None = None
    factors: Sequence[float] | None = None
    keep_ratio: bool = False
    antialias: bool = False  # as in Pillow, and not in OpenCV

    def __call__(self, images: Tensor) -> Tensor:
        old = size_of(images).float()
        new = torch.tensor(self.size).float() if self.size else _whole(old * torch.tensor(self.factors))
        if self.keep_ratio:
            new = _whole(torch.min(old * new.max() / old.max(), old * new.min() / old.min()))
        new = new.clamp(min=1).long()
        if not self.antialias:
            return _whole(functional.interpolate(images, tuple(new), mode="bilinear"))
        # OpenVINO ignores the `antialias` of ONNX's Resize, so the filter is a matrix for each axis.
        down, across = map(_pillows_filter, size_of(images), new)
        return _whole(down @ _whole(images @ across.T))


def triangle(positions: Tensor, cells: Any, reach: Any = 1) -> Tensor:
    """For each position, the weights with which a bilinear filter reads a row of cells."""
    return (1 - (positions[..., None] - (torch.arange(cells).float() + 0.5)).abs() / reach).relu()


def _pillows_filter(old: Any, new: Any) -> Tensor:
    weights = triangle((torch.arange(new).float() + 0.5) * (old / new), old, (old / new).clamp(min=1))
    return weights / weights.sum(1, keepdim=True)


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


@dataclass
class Preparation:
    """What a host does to an RGB image: its pipeline's `steps`, and then what its model does first."""

    steps: Sequence[Resize | Pad]
    takes_bgr: bool
    mean: Tensor  # 3 x 1 x 1, in the model's order of channels
    std: Tensor
    padding: Pad  # of the normalised image

    def __post_init__(self) -> None:
        self.sets_size = any(isinstance(step, Resize) and step.size for step in self.steps)
        sizes = [self.blank_input(size).shape[2:] for size in TRIED_SIZES if self.sets_size]
        self.long_side = max(sizes[0]) if sizes else None
        self.input_size = sizes[0] if len(set(sizes)) == 1 else None  # where all images get the same

    def blank_input(self, size: Sequence[int]) -> Tensor:
        """What the network gets for a black image."""
        return self.normalised(self.resized(torch.zeros(1, 3, *size))[0])

    def resized(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The images after the steps, and how many times as high and as wide their contents have become."""
        scale = torch.ones(2)
        for step in self.steps:
            before, images = size_of(images), step(images)
            if isinstance(step, Resize):
                scale = scale * size_of(images) / before
        return images, scale

    def normalised(self, images: Tensor) -> Tensor:
        images = images[:, [2, 1, 0]] if self.takes_bgr else images
        return self.padding((images - self.mean) / self.std)
