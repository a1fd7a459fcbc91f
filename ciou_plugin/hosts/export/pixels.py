"""Resizing and padding C x H x W images in a graph.

ONNX's own Resize rounds otherwise than OpenCV and Pillow, and one grey level is enough to change what an NMS keeps. So
the two libraries' fixed-point arithmetic is followed here, and the network sees the pixels that it sees in its host.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

OPENCV_ONE, PILLOW_ONE = 2**11, 2**22  # a weight of 1, in fixed point


def size_of(image: Tensor) -> Tensor:
    """The height and width."""
    return torch._shape_as_tensor(image)[-2:]


def doubles(*values: float) -> Tensor:
    """The hosts compute sizes in double precision, and a half must round as it does there."""
    return torch.tensor(values, dtype=torch.float64)


def floored(values: Tensor) -> Tensor:
    """OpenVINO fuses a cast, or a division of integers, with its neighbours and so keeps the fraction."""
    return values.floor().long()


def rounded(size: Tensor) -> Tensor:
    return torch.max(floored(size + 0.5), torch.tensor([1]))


def short_and_long(size: Tensor) -> tuple[Tensor, Tensor]:
    """Of shape (1,): the exporter would take a double with no axis for a float."""
    return torch.min(size[:1], size[1:]).double(), torch.max(size[:1], size[1:]).double()


def round_up(size: Tensor, divisor: int) -> Tensor:
    return floored((size.double() + (divisor - 0.5)) / divisor) * divisor


def pad(image: Tensor, size: Tensor, value: float = 0.0) -> Tensor:
    """At the right and the bottom, to at least `size`."""
    down, across = (torch.max(size, size_of(image)) - size_of(image)).unbind()
    return functional.pad(image, (0, across, 0, down), value=value)  # type: ignore[arg-type]


def _centres(count: Tensor) -> Tensor:
    return torch.arange(count[0]).double() + 0.5  # type: ignore[call-overload]


def _within(index: Tensor, count: Tensor) -> Tensor:
    return torch.min(torch.max(index, torch.tensor([0])), count - 1)


def _two_taps(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each new pixel, the old ones before and after its centre, and the share of the latter."""
    position = (_centres(new) * (doubles(1) / (new.double() / old.double())) - 0.5).float()
    before = position.floor()
    return _within(before.long(), old), _within(before.long() + 1, old), position - before


def resize_like_opencv(image: Tensor, size: Tensor, is_uint8: bool = True) -> Tensor:
    """`cv2.resize` with INTER_LINEAR, of bytes or of floats. It reads only the pixels that count."""
    old = size_of(image)
    top, bottom, down = _two_taps(old[:1], size[:1])
    left, right, across = _two_taps(old[1:], size[1:])

    def weights(share: Tensor, unit: float) -> list[Tensor]:
        return [(each * OPENCV_ONE).round() * unit if is_uint8 else each for each in (1 - share, share)]

    (of_left, of_right), lines = weights(across[:, None, None], 2**-4), []
    for rows, weight in zip((top, bottom), weights(down, 2**-16), strict=True):
        columns = image.index_select(1, rows).permute(2, 0, 1)  # runtimes gather fastest along the first axis
        line = columns.index_select(0, left).float() * of_left + columns.index_select(0, right).float() * of_right
        lines.append((line.floor() * weight).floor() if is_uint8 else line * weight)
    resized = ((lines[0] + lines[1]) * 0.25 + 0.5).floor() if is_uint8 else lines[0] + lines[1]
    return resized.permute(1, 2, 0)


def resize_like_pillow(image: Tensor, size: Tensor) -> Tensor:
    """`Image.resize` with BILINEAR, of bytes. Its filter widens as an image shrinks."""
    narrow = _filter_first_axis(image.permute(2, 0, 1), size[1:])  # W x C x H
    return _filter_first_axis(narrow.permute(2, 1, 0), size[:1]).permute(1, 0, 2)


def _filter_first_axis(values: Tensor, new: Tensor) -> Tensor:
    old = torch._shape_as_tensor(values)[:1]
    scale = old.double() / new.double()
    reach, centres = torch.max(scale, doubles(1)), (_centres(new) * scale)[:, None]
    count = floored(reach * 2) + 1
    taps = torch.max(floored(centres - reach + 0.5), torch.tensor([0])) + floored(_centres(count))
    distances = (taps.double() - centres + 0.5).abs() * (doubles(1) / reach)
    weights = torch.max(doubles(1) - distances, doubles(0)) * (taps < old).double()
    weights = floored(weights / weights.sum(1, keepdim=True) * PILLOW_ONE + 0.5).int()
    read = values.flatten(1).index_select(0, _within(taps, old).flatten()).int().view(*taps.shape, -1)
    total = weights[:, None] @ read
    return (total.double() / PILLOW_ONE + 0.5).floor().float().view(-1, *values.shape[1:])
