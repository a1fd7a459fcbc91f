"""Boxes to time with: a real detector's candidates where they are at hand, and otherwise generated ones."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .boxes import crowd, pairs, read_candidates
from .harness import Context

CHECKPOINT = "yolox_nano/yolox_nano_coco.pth"  # in the real data
PITCH = 800  # pixels between the images of a tiled scene


class Scene(NamedTuple):
    boxes: Tensor
    scores: Tensor
    labels: Tensor


def origin(context: Context) -> str:
    return "generated" if context.data is None else "real"


@cache
def candidates(context: Context) -> list[Scene]:
    """For each of 1,500 images."""
    if context.data is None:
        images = [crowd(100 + seed % 750, labels=14, seed=seed, extent=600) for seed in range(1500)]
    else:
        images = read_candidates(context.data)
    return [
        Scene(boxes.to(context.device), scores.to(context.device), labels.to(context.device, torch.int64))
        for boxes, scores, labels in images
    ]


def tiled(context: Context, count: int) -> Scene:
    """Images side by side in a square, so that scenes of any size are equally dense."""
    images = candidates(context)
    used = int(np.searchsorted(np.cumsum([len(image.scores) for image in images]), count)) + 1
    side = math.isqrt(used - 1) + 1
    moved = [
        image._replace(boxes=image.boxes + PITCH * image.boxes.new_tensor(divmod(number, side) * 2))
        for number, image in enumerate(images[:used])
    ]
    return Scene(*(torch.cat(column)[:count] for column in zip(*moved, strict=True)))


def stacked(context: Context, count: int, labels: int) -> Scene:
    """The boxes of many images in one frame, with labels drawn evenly."""
    boxes, scores, _ = (torch.cat(column)[:count] for column in zip(*candidates(context), strict=True))
    drawn = torch.randint(labels, (count,), generator=torch.Generator().manual_seed(0))
    return Scene(boxes, scores, drawn.to(context.device))


def loss_rows(context: Context, count: int) -> tuple[Tensor, Tensor]:
    pred, target = pairs(count)
    return pred.to(context.device).requires_grad_(), target.to(context.device)


def sparse_weights(context: Context, count: int) -> Tensor:
    """As RetinaNet's: (N, 4), and 0 for all but 1% of the rows."""
    positive = torch.rand(count, 1, generator=torch.Generator().manual_seed(0)) < 0.01
    return positive.float().repeat(1, 4).to(context.device)


def batch() -> list[tuple[Tensor, Tensor, Tensor]]:
    """Four images of noise for the small detectors, each with the boxes and labels of twelve objects."""
    images = torch.randint(256, (4, 3, 192, 192), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    boxes = (0.6 * (pairs(48)[1] + 45)).view(4, 12, 4)
    return [(image, objects, torch.arange(12) % 3) for image, objects in zip(images, boxes, strict=True)]
