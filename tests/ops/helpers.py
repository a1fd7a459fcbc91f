"""Inputs and assertions that the tests share. Needs no pytest: see on_gpu.py."""

import unittest

import numpy as np
import torch

import ciou_plugin
from ciou_plugin.errors import UserError
from tests.ops import reference

LOSSES = {kind: getattr(ciou_plugin, f"{kind}_loss") for kind in ("iou", "giou", "diou", "ciou")}


def pairs(count, seed=0):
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


def crowd(count, labels=2, seed=0, extent=150):
    """Boxes, scores and labels: about six candidates around each object."""
    random = torch.Generator().manual_seed(seed)
    objects = count // 6 + 1
    which = torch.randint(objects, (count,), generator=random)
    size = (15 + 50 * torch.rand(objects, 2, generator=random))[which]
    centre = (extent * torch.rand(objects, 2, generator=random))[which]
    centre = centre + 0.07 * size * torch.randn(count, 2, generator=random)
    size = size * (0.1 * torch.randn(count, 2, generator=random)).exp()
    return torch.cat([centre - size / 2, centre + size / 2], 1), torch.rand(count, generator=random), which % labels


def read_candidates(data):
    """A real detector's boxes, scores and labels before NMS, for each of 1,500 images."""
    with np.load(data / "yolox_nano" / "candidates.npz") as file:
        sizes = np.diff(file["offsets"]).tolist()
        columns = [torch.from_numpy(file[name]).split(sizes) for name in ("boxes", "scores", "category_ids")]
    return list(zip(*columns, strict=True))


def value_and_gradient(loss, pred, *arguments, **keywords):
    pred = pred.detach().requires_grad_()
    value = loss(pred, *arguments, **keywords)
    value.sum().backward()
    return value.detach(), pred.grad


def assert_close(actual, expected, tolerance=2e-6, note=""):
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu()
    actual = actual.detach().cpu().double()
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, msg=lambda text: f"{note}\n{text}")


def assert_nms_matches_reference(device, scene, **options):
    """Box by box. The order is checked apart, as rounding may swap two decayed scores that all but tie."""
    boxes, scores, keep = ciou_plugin.cluster_nms(*(each.to(device) for each in scene), **options)
    right_boxes, right_scores, right_keep = reference.nms(*scene, **options)
    assert keep.sort().values.tolist() == right_keep.sort().values.tolist(), options
    assert_close(boxes[keep.argsort()], right_boxes[right_keep.argsort()], 2e-5, options)
    assert_close(scores[keep.argsort()], right_scores[right_keep.argsort()], note=options)
    rows = list(zip((-scores).tolist(), keep.tolist(), strict=True))
    assert rows == sorted(rows), options


def refuses(pattern):
    return unittest.TestCase().assertRaisesRegex(UserError, pattern)
