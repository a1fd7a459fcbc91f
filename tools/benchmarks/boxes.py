"""Generated and real boxes, for the benchmark and the tests."""

from __future__ import annotations

from pathlib import Path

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


def read_candidates(data: Path) -> list[tuple[Tensor, Tensor, Tensor]]:
    """A real detector's boxes, scores and labels before NMS, for each of 1,500 images."""
    with np.load(data / "yolox_nano" / "candidates.npz") as file:
        sizes = np.diff(file["offsets"]).tolist()
        columns = [torch.from_numpy(file[name]).split(sizes) for name in ("boxes", "scores", "category_ids")]
    return list(zip(*columns, strict=True))
