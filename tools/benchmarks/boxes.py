"""Generated and real boxes, for the benchmark and the tests."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def pairs(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Predictions and targets, from far apart to nearly equal."""
    random = torch.Generator().manual_seed(seed)
    centre, size = 200 * torch.rand(count, 2, generator=random), 5 + 80 * torch.rand(count, 2, generator=random)
    error = 0.02 + torch.rand(count, 1, generator=random) ** 3
    new_centre = centre + error * size * torch.randn(count, 2, generator=random)
    new_size = size * (error * torch.randn(count, 2, generator=random)).exp()
    return (
        torch.cat([new_centre - new_size / 2, new_centre + new_size / 2], 1),
        torch.cat([centre - size / 2, centre + size / 2], 1),
    )


def crowd(count: int, labels: int = 2, seed: int = 0, extent: float = 150) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, scores and labels: about six candidates around each object."""
    random = torch.Generator().manual_seed(seed)
    objects = count // 6 + 1
    which = torch.randint(objects, (count,), generator=random)
    size = (15 + 50 * torch.rand(objects, 2, generator=random))[which]
    centre = (extent * torch.rand(objects, 2, generator=random))[which]
    centre = centre + 0.07 * size * torch.randn(count, 2, generator=random)
    size = size * (0.1 * torch.randn(count, 2, generator=random)).exp()
    return torch.cat([centre - size / 2, centre + size / 2], 1), torch.rand(count, generator=random), which % labels


class Detector(NamedTuple):
    """A real detector whose boxes before NMS are in the test data, with its stock settings."""

    candidates: str
    ground_truth: str
    score_threshold: float
    iou_threshold: float
    max_num: int = 100


DETECTORS = {
    "YOLOX-nano": Detector("yolox_nano/candidates.npz", "yolox_nano/val2017_boxes.json", 0.01, 0.65),
    "NanoDet": Detector("candidates/nanodet.npz", "yolox_nano/val2017_boxes.json", 0.05, 0.6),
    "FCOS, BCCD": Detector("candidates/bccd_fcos.npz", "bccd/val.json", 0.05, 0.5),
    "Mask R-CNN, nuclei": Detector("candidates/nuclei_mask_rcnn.npz", "nuclei/val.json", 0.05, 0.5),
}


def read_candidates(
    data: Path, detector: str = "YOLOX-nano", score_threshold: float = 0.0
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """A real detector's boxes, scores and category ids before NMS, for each image."""
    with np.load(data / DETECTORS[detector].candidates) as file:
        columns = file["boxes"], file["scores"], file["category_ids"].astype(np.int64)
        kept = columns[1] >= np.float32(score_threshold)
        sizes = np.diff(np.append(0, kept.cumsum())[file["offsets"]]).tolist()
    return list(zip(*(torch.from_numpy(column[kept]).split(sizes) for column in columns), strict=True))
