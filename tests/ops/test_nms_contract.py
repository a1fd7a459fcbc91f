"""What the NMS gives on every back end. Needs no pytest: see on_gpu.py."""

import itertools
import math

import torch

from ciou_plugin import cluster_nms
from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions
from tests.ops.helpers import assert_close, assert_nms_matches_reference, changed_options, refuses
from tools.benchmarks.boxes import crowd

EXAMPLE = [(0, 0, 10, 10), (1, 0, 11, 10), (4, 0, 14, 10), (3, 1, 13, 11), (0, 0, 10, 11), (30, 30, 40, 40)]
EVERYTHING = {"decay": "distance", "merge_threshold": 0.6}


def run(device, boxes, scores=None, labels=None, dtype=torch.float32, criterion="iou", **options):
    """On lists. Scores fall from 0.9 to 0.4 unless they are given."""
    scores = torch.linspace(0.9, 0.4, len(boxes)) if scores is None else torch.tensor(scores)
    labels = None if labels is None else torch.tensor(labels, device=device)
    boxes = torch.tensor(boxes, dtype=dtype, device=device).view(-1, 4)
    return cluster_nms(boxes, scores.to(device), labels, criterion=criterion, **options)


def kept(*arguments, **options):
    return run(*arguments, **options).keep.tolist()


def test_every_variant_matches_the_reference(device):
    variants = itertools.product(("iou", "diou", "ciou"), (None, "overlap", "distance", "excess"), (None, 0.7))
    for seed, (criterion, decay, merge) in enumerate(variants):
        assert_nms_matches_reference(
            device, crowd(75, seed=seed), criterion=criterion, decay=decay, merge_threshold=merge
        )


def test_every_setting_is_used_as_in_the_reference(device):
    for options in [
        {"beta": 0.4, "iou_threshold": 0.4},
        {"beta": 2.5, "decay": "distance", "sigma": 0.7, "decay_beta": 1.0, "min_score": 0.2},
        {"iou_threshold": 0.7, "merge_threshold": 0.3},  # survivors are merged into each other
        {"iou_threshold": 0.0, "merge_threshold": 0.0},
        {"iou_threshold": 1.0, "decay": "overlap", "sigma": 0.001},
        {"max_num": 5, "merge_threshold": 0.6},
        {"max_num": 7, "decay": "distance"},
        {"min_score": 0.5, "merge_threshold": 0.6},
        {"decay": "excess", "decay_threshold": 0.6, "sigma": 0.5, "iou_threshold": 0.3},
        {"merge_threshold": 0.4, "merge_power": 0.5},
        changed_options(RECIPE_NMS),
        {"max_num": 0},
        {"max_num": 10**30},
    ]:
        assert_nms_matches_reference(device, crowd(70), **options)


def test_one_label_and_many_labels_match_the_reference(device):
    assert_nms_matches_reference(device, crowd(130)[:2], **EVERYTHING)
    assert_nms_matches_reference(device, crowd(130, labels=20), **EVERYTHING)


def test_worked_example(device):
    assert kept(device, EXAMPLE) == [0, 2, 5]
    result = run(device, EXAMPLE, decay="overlap")
    assert result.keep.tolist() == [0, 5, 2, 1, 3, 4]
    assert_close(result.scores, [0.9, 0.4, 0.279419, 0.028149, 0.020553, 0.003605])
    result = run(device, EXAMPLE, decay="distance")
    assert result.keep.tolist() == [0, 2, 5, 1, 3, 4]
    assert_close(result.scores, [0.9, 0.400980, 0.4, 0.059514, 0.044607, 0.010224])
    result = run(device, EXAMPLE, decay="excess")
    assert result.keep.tolist() == [0, 2, 5, 3, 1, 4]
    assert_close(result.scores, [0.9, 0.6507, 0.4, 0.1426, 0.0598, 0.0120], 1e-4)
    result = run(device, EXAMPLE, merge_threshold=0.8)
    assert_close(result.boxes, [(0.325792, 0, 10.325792, 10.226244), EXAMPLE[2], EXAMPLE[5]])


def test_detectors_threshold_holds_for_decayed_boxes_only(device):
    """Box 1 falls from 0.8 to 0.028 and box 2 from 0.005 to 0.00003. Box 3 touches no other."""
    boxes = torch.tensor([*EXAMPLE[:2], EXAMPLE[0], EXAMPLE[5]], dtype=torch.float32, device=device)
    scores = torch.tensor([0.9, 0.8, 0.005, 0.0005], device=device)

    def kept_at(threshold, **options):
        options = NMSOptions(decay="overlap", **options).for_detector(threshold)
        return suppress(boxes, scores, None, options).keep.tolist()

    assert kept_at(0.3) == [0, 3]
    assert kept_at(0.01) == kept_at(None) == [0, 1, 3]
    assert kept_at(1e-5) == kept_at(0) == [0, 1, 3, 2]
    assert kept_at(0.3, min_score=0.001) == [0, 1]


def test_aspect_term_decides_a_pair_that_distance_alone_does_not(device):
    boxes = [(-10, -7, 10, 7), (-7, -10, 7, 10)]  # IoU 0.5385, and the same centre
    assert kept(device, boxes, criterion="diou", iou_threshold=0.537) == [0]
    assert kept(device, boxes, criterion="ciou", iou_threshold=0.537) == [0, 1]


def test_large_half_precision_copies_leave_one(device):
    for criterion in ("iou", "diou", "ciou"):
        assert kept(device, [(0, 0, 300, 300)] * 2, dtype=torch.float16, criterion=criterion) == [0]


def test_negative_coordinates_do_not_let_labels_meet(device):
    assert kept(device, [(0, 0, 10, 10), (-11, -11, -1, -1)], labels=[0, 1]) == [0, 1]


def test_ties_go_to_the_lower_index(device):
    assert kept(device, [(0, 0, 10, 10)] * 3, [0.5] * 3) == [0]
    assert kept(device, [(0, 0, 10, 10)] * 2, [-0.0, 0.0]) == [0]
    assert kept(device, [(0, 0, 10, 10)] * 40, [0.5] * 40, labels=list(range(40, 0, -1))) == list(range(40))


def test_pair_exactly_at_the_threshold_is_kept(device):
    for height, threshold in ((5, 0.5), (3, 0.3), (6, 0.6), (7, 0.7)):
        assert kept(device, [(0, 0, 10, 10), (0, 0, 10, height)], iou_threshold=threshold) == [0, 1]


def test_inverted_box_is_kept_and_moves_no_other_at_a_high_beta(device):
    for beta, far in ((13, 1e5), (16, 1e9), (30, 1e3), (100, 100)):
        boxes = [(0, 0, 10, 10), (0, 0, 10, 11), (far, 0, 0, 10)]
        result = run(device, boxes, criterion="ciou", beta=beta, merge_threshold=0.8)
        assert (result.keep.tolist(), result.boxes[0, 0].item()) == ([0, 2], 0)


def test_suppressed_box_suppresses_nothing(device):
    assert kept(device, [(0, 0, 10, 10), (3, 0, 13, 10), (6, 0, 16, 10)]) == [0, 2]


def test_chain_keeps_every_second_box(device, length=150):
    assert kept(device, [(3 * i, 0, 3 * i + 10, 10) for i in range(length)]) == list(range(0, length, 2))


def test_chain_of_2000_meets_no_cap_on_iterations(device):
    test_chain_keeps_every_second_box(device, 2000)


def test_distance_saves_a_neighbour(device):
    boxes = [(0, 0, 100, 100), (32, 0, 132, 100)]
    assert kept(device, boxes) == [0]
    assert kept(device, boxes, criterion="diou") == [0, 1]


def test_no_boxes_give_empty_tensors_of_the_right_shapes_and_dtypes(device):
    for dtype, options in itertools.product((torch.float32, torch.float16), ({}, EVERYTHING)):
        result = run(device, [], labels=[], dtype=dtype, **options)
        assert [(each.shape, each.dtype) for each in result] == [
            ((0, 4), dtype),
            ((0,), torch.float32),
            ((0,), torch.int64),
        ]


def test_labels_of_any_size_or_type_are_grouped(device):
    for a, b, c in [(-1, 10**12, 10**12 + 1), (-(2**63), 2**63 - 1, 0), (0.5, 0.25, -3.0)]:
        assert kept(device, [(0, 0, 10, 10)] * 6, labels=[a, b, a, c, b, c]) == [0, 1, 3]
    assert kept(device, [(0, 0, 10, 10)] * 2, labels=[0.0, -0.0]) == [0]


def test_row_with_nan_or_infinity_is_left_out_and_spoils_no_other(device):
    boxes, scores, labels = crowd(45)
    for bad, options in itertools.product((math.nan, math.inf, -math.inf), ({}, EVERYTHING)):
        rows = torch.cat([boxes, scores[:, None]], 1)
        rows[:5, 4] = 1
        rows[range(5), range(5)] = bad
        rows = rows.to(device)
        result = cluster_nms(rows[:, :4], rows[:, 4], labels.to(device), **options)
        right = cluster_nms(rows[5:, :4], rows[5:, 4], labels[5:].to(device), **options)
        assert torch.equal(result.keep, right.keep + 5)
        assert_close(result.boxes, right.boxes)
        assert_close(result.scores, right.scores)


def test_empty_and_inverted_boxes_overlap_nothing(device):
    boxes = [(0, 0, 10, 10), (5, 5, 5, 5), (5, 5, 5, 5), (10, 0, 0, 10), (10, 10, 0, 0)]
    result = run(device, boxes, criterion="ciou", iou_threshold=0, **EVERYTHING)
    assert_close(result.boxes, boxes, 0)
    assert_close(result.scores, torch.linspace(0.9, 0.4, 5), 0)


def test_logits_are_sorted_but_never_decayed_or_merged(device):
    logits = [-3.0, -1.0, 2.0, -2.0, -4.0, -0.5]
    assert kept(device, EXAMPLE, logits) == [2, 5, 0]
    for options in ({"decay": "overlap"}, {"merge_threshold": 0.8}):
        with refuses("negative.*probabilities"):
            run(device, EXAMPLE, logits, **options)


def test_merging_boxes_of_score_zero_leaves_the_survivor_in_place(device):
    assert run(device, EXAMPLE[:2], [0.0, 0.0], merge_threshold=0.5).boxes.tolist() == [[0, 0, 10, 10]]


def test_outputs_have_the_inputs_dtypes_but_merged_integers_become_floats(device):
    for dtype in (torch.float16, torch.bfloat16, torch.int32):
        assert run(device, EXAMPLE, dtype=dtype).boxes.dtype == dtype
        merged = run(device, EXAMPLE, dtype=dtype, merge_threshold=0.8).boxes
        assert merged.dtype == (dtype if dtype.is_floating_point else torch.float32)
        assert_close(merged[0, :1], [0.325792], 2e-3)


def test_inputs_are_not_changed_and_may_require_a_gradient(device):
    boxes, scores, labels = (each.to(device) for each in crowd(30))
    result = cluster_nms(boxes.requires_grad_(), scores.requires_grad_(), labels, **EVERYTHING)
    assert not any(each.requires_grad for each in result)
    assert all(torch.equal(now.cpu(), before) for now, before in zip((boxes, scores, labels), crowd(30), strict=True))
