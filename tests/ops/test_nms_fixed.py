"""The matrix form gives what `cluster_nms` gives, with every option, and also in real float16."""

import math
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from ciou_plugin.ops.backends.graph import fixed_nms
from ciou_plugin.ops.backends.plain import Matrix
from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions
from tests.ops.helpers import assert_close, changed_options
from tests.ops.test_nms_export import EVERYTHING, exported, in_onnxruntime
from tools.benchmarks.boxes import crowd

pytestmark = pytest.mark.filterwarnings("ignore")
CAP = 90
OPTIONS = [
    NMSOptions(),
    EVERYTHING,
    replace(RECIPE_NMS, decay_threshold=0.2).for_detector(0.3, CAP),
    NMSOptions(criterion="diou", iou_threshold=0.3, decay="overlap", merge_threshold=0, merge_power=0.5),
    replace(RECIPE_NMS, class_agnostic=True, class_min_scores=(0.1, 0.9, 0.5)),
]


class Fixed(torch.nn.Module):
    def __init__(self, options, candidates=150):
        super().__init__()
        self.options, self.candidates = options, candidates

    def forward(self, boxes, scores, labels):
        return fixed_nms(boxes, scores, labels, self.options, self.candidates, CAP)


def batch():
    """A crowd, the same with faulty and empty rows, and an image with nothing."""
    boxes, scores, labels = (torch.stack([column] * 3) for column in crowd(120, labels=3))
    boxes[1, 0, 0], boxes[1, 1, 3], scores[1, 2], scores[1, 60:], scores[2] = math.nan, math.inf, math.nan, 0, 0
    boxes[1, 5], boxes[1, 6] = boxes[1, 7].flip(0), 0
    return boxes, scores, labels


def exact(boxes, scores, labels, options):
    boxes, scores, labels = (column[scores > 0] for column in (boxes, scores, labels))
    boxes, scores, keep = suppress(boxes, scores, labels, options)
    return [column[:CAP] for column in (boxes, scores, labels[keep])]


def test_every_option_is_tried_here():
    assert {name for options in OPTIONS for name in changed_options(options)} == {
        each.name for each in fields(NMSOptions)
    }


@pytest.mark.parametrize("options", OPTIONS)
def test_matrix_in_onnx_runtime_gives_the_exact_result(options):
    outputs = in_onnxruntime(exported(Fixed(options), batch(), any_count=False))(*batch())
    for scene, found in zip(zip(*batch(), strict=True), zip(*outputs, strict=True), strict=True):
        for right, column in zip(exact(*scene, options), found, strict=True):
            assert_close(torch.from_numpy(column[: len(right)]), right, 2e-5)
            assert not column[len(right) :].any()


def test_only_the_best_candidates_count():
    boxes, scores, labels = batch()
    best = scores[0].argsort(descending=True)[:30]
    right = exact(boxes[0, best], scores[0, best], labels[0, best], RECIPE_NMS)[1]
    found = Fixed(RECIPE_NMS, 30)(boxes, scores, labels)[1][0]
    assert_close(found[found > 0], right)


@pytest.mark.parametrize("side", [200, 4096])
def test_float16_arithmetic_neither_overflows_nor_divides_by_zero(side):
    """ONNX Runtime on a CPU does most sums in float32 after all. ONNX's reference runs them as they stand."""
    onnx, float16 = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime.transformers.float16")
    boxes, scores, labels = (torch.stack([column, column]) for column in crowd(60, labels=3))
    boxes, scores[1, 20:] = (boxes - boxes.min()) * (side / (boxes.max() - boxes.min())), 0
    scores = (scores > 0) * (1 + scores.argsort().argsort()) / 64  # no two tie in float16
    boxes[:, 0] = torch.tensor([0, 0, side, side])
    X = Matrix(boxes[0].T, boxes[0].T, labels[0, :, None] == labels[0], RECIPE_NMS.rule).X
    near = X[(X > 0.5) & (X < 0.7)].sort()[0]
    middle = float(near[near.diff().argmax()] + near.diff().max() / 2)  # where rounding tips no pair
    module = Fixed(replace(RECIPE_NMS, iou_threshold=middle, merge_threshold=middle))
    graph = onnx.load_from_string(exported(module, (boxes, scores, labels), any_count=False))
    reference = pytest.importorskip("onnx.reference")

    class GatherElements(reference.op_run.OpRun):
        """The reference's own takes at most 32 rows."""

        def _run(self, data, indices, axis):
            return (np.take_along_axis(data, indices, axis),)

    graph = float16.convert_float_to_float16(graph, op_block_list=[])
    feed = {"boxes": boxes.half().numpy(), "scores": scores.half().numpy(), "labels": labels.numpy()}
    found = reference.ReferenceEvaluator(graph, new_ops=[GatherElements]).run(None, feed)
    right = module(boxes, scores, labels)
    assert found[0].dtype == np.float16 and np.isfinite(found[0]).all()
    np.testing.assert_allclose(found[1], right[1], atol=0.02)
    assert np.median(abs(found[0] - right[0].numpy())[right[1] > 0.3]) < side / 1000
