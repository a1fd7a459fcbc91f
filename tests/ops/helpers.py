"""Inputs and assertions that the tests share. Needs no pytest: see on_gpu.py."""

import os
import subprocess
import sys
import unittest
from functools import partial
from pathlib import Path

import torch

import ciou_plugin
from ciou_plugin.errors import UserError
from ciou_plugin.ops import loss_table, losses
from ciou_plugin.ops.options import NMSOptions
from tests.ops import reference

# Every row of the table, and every kind with a power below and above 1, as kind and settings.
VARIANTS = [(row.kind, dict(row.settings)) for row in loss_table.LOSSES.values()] + [
    (kind, {"power": power}) for kind, takes in loss_table.KINDS.items() if "power" in takes for power in (0.5, 2.5)
]
LOSSES = {name: partial(getattr(losses, f"{row.kind}_loss"), **row.settings) for name, row in loss_table.LOSSES.items()}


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


def python(*arguments, cwd=Path(__file__).parents[2], **variables):
    """What a new process prints. A variable that is None is unset."""
    environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def changed_options(options):
    """The keywords that differ from the defaults."""
    return {name: value for name, value in options.keywords().items() if value != getattr(NMSOptions, name)}
