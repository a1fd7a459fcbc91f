"""`multiclass_cluster_nms`, from a batch of raw outputs to detections."""

import math

import pytest
import torch
from torchvision.ops import batched_nms, box_convert

from ciou_plugin import RECIPE_OPTIONS, multiclass_cluster_nms
from tests.ops import reference
from tests.ops.helpers import assert_close, refuses
from tests.ops.test_nms_export import exported, in_onnxruntime
from tools.benchmarks.boxes import crowd


def outputs(count=90, classes=4, seed=0):
    """Of three images, the last of which shows nothing."""
    boxes = torch.stack([crowd(count, seed=seed + image)[0] for image in range(3)])
    scores = torch.rand(3, count, classes, generator=torch.Generator().manual_seed(seed)) ** 6
    scores[2] *= 0.01
    return boxes, scores


BOXES, SCORES = outputs()


@pytest.mark.parametrize("multi_label", [True, False])
@pytest.mark.parametrize("class_agnostic", [False, True])
def test_plain_criterion_gives_what_a_loop_over_torchvision_gives(multi_label, class_agnostic):
    found = multiclass_cluster_nms(
        BOXES, SCORES, max_num=12, criterion="iou", multi_label=multi_label, class_agnostic=class_agnostic
    )
    assert [len(each.keep) for each in found] == [12, 12, 0]
    for result, boxes, scores in zip(found, BOXES, SCORES, strict=True):
        scores = scores if multi_label else scores * (scores == scores.amax(1, keepdim=True))
        rows, labels = (scores > 0.05).nonzero(as_tuple=True)
        keep = batched_nms(boxes[rows], scores[rows, labels], labels * (not class_agnostic), 0.5)[:12]
        right = boxes[rows[keep]], scores[rows, labels][keep], labels[keep], rows[keep]
        assert all(map(torch.equal, result, right))


@pytest.mark.parametrize("threshold", [0.0, 0.05, 0.3, 0.7])
def test_decay_returns_no_score_under_the_threshold(threshold):
    result = multiclass_cluster_nms(BOXES, SCORES, score_threshold=threshold, max_num=None, **RECIPE_OPTIONS)[0]
    rows, labels = (SCORES[0] > threshold).nonzero(as_tuple=True)
    right = reference.nms(BOXES[0, rows], SCORES[0, rows, labels], labels, min_score=threshold, **RECIPE_OPTIONS)
    assert result.scores.min() > threshold
    assert_close(result.scores, right[1])


def test_centres_and_sizes_in_any_layout_give_the_same_detections():
    """As a YOLO gives them: (B, 4 + C, N)."""
    raw = torch.cat([box_convert(BOXES, "xyxy", "cxcywh"), SCORES], 2).mT.contiguous()
    found = multiclass_cluster_nms(raw.mT[..., :4], raw.mT[..., 4:], box_format="cxcywh", **RECIPE_OPTIONS)
    for result, right in zip(found, multiclass_cluster_nms(BOXES, SCORES, **RECIPE_OPTIONS), strict=True):
        for ours, theirs in zip(result, right, strict=True):
            assert_close(ours, theirs, 1e-4)


def test_empty_batch_no_rows_and_nan_give_no_detections():
    assert multiclass_cluster_nms(BOXES[:0], SCORES[:0]) == []
    for arguments in [(BOXES[:, :0], SCORES[:, :0]), (BOXES, SCORES * math.nan), (BOXES * math.nan, SCORES)]:
        assert [each.boxes.shape for each in multiclass_cluster_nms(*arguments)] == [(0, 4)] * 3


def test_exports_with_any_number_of_candidates():
    class Model(torch.nn.Module):
        def forward(self, boxes, scores):
            return tuple(multiclass_cluster_nms(boxes[None], scores[None], box_format="cxcywh", **RECIPE_OPTIONS)[0])

    run = in_onnxruntime(exported(Model(), (BOXES[0], SCORES[0])))
    for image in zip(*outputs(200, seed=1), strict=True):
        for ours, right in zip(run(*image), Model()(*image), strict=True):
            assert_close(torch.as_tensor(ours), right, 1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": BOXES[0]}, r"boxes has shape \(90, 4\).*boxes\[None\]"),
        ({"boxes": BOXES.tolist()}, "boxes is a list"),
        ({"scores": SCORES.mT}, r"scores has shape \(3, 4, 90\), but must be \(3, 90, C\)"),
        ({"scores": SCORES[..., :0]}, r"scores has shape \(3, 90, 0\)"),
        ({"scores": SCORES.logit()}, "must be probabilities"),
        ({"score_threshold": 25}, "score_threshold is 25"),
        ({"max_num": -1}, "max_num is -1"),
        ({"box_format": "xywh"}, "box_format is 'xywh'"),
    ],
)
def test_bad_input_is_named(change, message):
    with refuses(message):
        multiclass_cluster_nms(**{"boxes": BOXES, "scores": SCORES, **change})
