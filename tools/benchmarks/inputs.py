"""Boxes to time with: a real detector's candidates where they are at hand, and otherwise generated ones."""

from __future__ import annotations

import importlib.util
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .boxes import DETECTORS, crowd, pairs, read_candidates
from .harness import Context

CHECKPOINT = "yolox_nano/yolox_nano_coco.pth"  # in the real data
MOST_IMAGES = 300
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


def detector_candidates(context: Context, name: str) -> list[Scene]:
    """What enters a real detector's NMS at its own score threshold, for at most `MOST_IMAGES`."""
    assert context.data is not None
    scenes = read_candidates(context.data, name, DETECTORS[name].score_threshold)
    return [Scene(*(each.to(context.device) for each in scene)) for scene in scenes[:: len(scenes) // MOST_IMAGES + 1]]


def has_yolox(context: Context) -> bool:
    return context.data is not None and importlib.util.find_spec("mmdet") is not None


def yolox_outputs(context: Context) -> tuple[Tensor, Tensor]:
    """YOLOX-nano's boxes (16, 8400, 4) and class scores (16, 8400, 80) for 16 real images at 640 px."""
    import mmcv
    from mmdet.apis import init_detector

    assert context.data is not None
    config = Path(__file__).parents[2] / "configs" / "mmdet" / "yolox_nano_giou.py"
    model = init_detector(config, str(context.data / CHECKPOINT), palette="coco", device="cpu")
    paths = sorted((context.data / "coco" / "val2017").iterdir())[:16]
    images = [
        mmcv.impad(mmcv.imrescale(mmcv.imread(path), (640, 640)), shape=(640, 640), pad_val=114) for path in paths
    ]
    with torch.no_grad():
        maps = model(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float())
    classes, offsets, objectness = (torch.cat([level.flatten(2).mT for level in each], 1) for each in maps)
    head, sizes = model.bbox_head, [level.shape[2:] for level in maps[0]]
    priors = torch.cat(head.prior_generator.grid_priors(sizes, device="cpu", with_stride=True))
    boxes, scores = head._bbox_decode(priors, offsets), classes.sigmoid() * objectness.sigmoid()
    return boxes.to(context.device), scores.contiguous().to(context.device)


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
