"""What the losses and `box_overlap` give on every back end. Needs no pytest: see on_gpu.py."""

import itertools
import math
from functools import partial

import torch

from ciou_plugin import box_overlap, ciou_loss, diou_loss, giou_loss
from ciou_plugin.ops.losses import box_loss
from tests.ops import reference
from tests.ops.helpers import LOSSES, VARIANTS, assert_close, value_and_gradient
from tools.benchmarks.boxes import pairs


def box(device, *edges, dtype=torch.float32):
    return torch.tensor([edges], dtype=dtype, device=device)


def test_values_and_both_gradients_match_the_reference(device):
    pred, target = pairs(67)
    upstream = torch.linspace(-1, 2, len(pred))
    for (kind, settings), both in itertools.product(VARIANTS, (False, True)):
        a, b = pred.to(device, copy=True).requires_grad_(), target.to(device, copy=True).requires_grad_(both)
        value = box_loss(kind, a, b, **settings)
        value.backward(upstream.to(device))
        right, by_pred, by_target = reference.losses(kind, pred, target, **settings)
        tolerance = 1e-3 if settings.get("power") == 0.5 else 2e-6  # a root magnifies the rounding of a term near 0
        assert_close(value, right, tolerance, (kind, settings))
        assert_close(a.grad, by_pred * upstream[:, None], tolerance, (kind, settings))
        if both:
            assert_close(b.grad, by_target * upstream[:, None], tolerance, (kind, settings))


def test_perfect_prediction_has_zero_loss_and_zero_gradient(device):
    boxes = torch.cat([box(device, 0, 0, 10, 10), pairs(20)[0].to(device)])
    for kind, settings in VARIANTS:
        value, gradient = value_and_gradient(partial(box_loss, kind), boxes, boxes, **settings)
        assert value.tolist() == [0] * 21, kind
        assert gradient.abs().max() < 1e-7, kind


def test_boxes_on_which_other_libraries_fail_give_the_right_value_and_a_finite_gradient(device):
    for pred, target, dtype, right in [
        ((30, 75, 30, 75), (20, 60, 40, 90), torch.float32, 1.0),
        ((200, 599, 300, 599), (200, 500, 300, 600), torch.float32, 1.12005),
        ((0, 0, 300, 300), (10, 10, 310, 310), torch.float16, 0.124085),
        ((0, 0, 10, 10), (200, 200, 210, 210), torch.float16, 1.907029),
        ((0, 0, 10, 40), (0, 0, 40, 10), torch.float32, 0.997768),
        ((0, 0, 10, 5), (0, 0, 10, 10), torch.float32, 0.534498),  # IoU exactly at the gate
        ((0, 0, 4, 2), (1, 0, 4, 3), torch.float32, 0.478091),
        ((5, 6, 10, 7), (0, 0, 0, 0), torch.float32, 1 + 98.5 / 149),
        ((20, 0, 0, 10), (0, 0, 20, 10), torch.float32, 1.0),  # inverted, so empty
    ]:
        value, gradient = value_and_gradient(
            ciou_loss, box(device, *pred, dtype=dtype), box(device, *target, dtype=dtype)
        )
        assert_close(value, [right], note=pred)
        assert value.dtype == torch.float32 and gradient.dtype == dtype and gradient.isfinite().all(), pred


def test_worked_values_of_the_other_kinds(device):
    assert_close(ciou_loss(box(device, 0, 0, 10, 40), box(device, 0, 0, 40, 10), aspect_gate=0), [1.166235])
    assert_close(giou_loss(box(device, 0, 0, 4, 2), box(device, 1, 0, 4, 3)), [0.537879])
    assert_close(diou_loss(box(device, 0, 0, 4, 2), box(device, 1, 0, 4, 3)), [0.474545])
    pred = torch.tensor([[0.0, 0, 4, 2], [60, 0, 70, 10]], device=device)
    target = torch.tensor([[1.0, 0, 4, 3], [0, 0, 10, 10]], device=device)
    for name, right in {
        "eiou": [0.648157, 1.72],
        "siou": [0.480420, 1.384967],
        "wiou-v1": [0.463728, 2.054433],
        "alpha-ciou": [0.837724, 1.373248],
    }.items():
        assert_close(LOSSES[name](pred, target), right, note=name)


def test_any_coordinates_up_to_1e9_give_a_bounded_loss_and_a_finite_gradient(device):
    levels = torch.tensor([-1e9, -3.0, -1e-13, 0.0, 0.0, 1e-38, 1e-30, 1e-20, 1e-12, 1e-4, 1.0, 1.0000001, 7.0, 1e9])
    edges = levels[torch.randint(len(levels), (2, 3000, 4), generator=torch.Generator().manual_seed(0))].to(device)
    for kind, settings in VARIANTS:
        value, gradient = value_and_gradient(partial(box_loss, kind), *edges, **settings)
        assert ((value >= 0) & (value <= 4)).all(), (kind, settings)
        assert gradient.isfinite().all(), (kind, settings)


def test_empty_and_inverted_boxes_in_float16_give_every_loss_a_finite_gradient(device):
    edges = 300 * torch.randint(-2, 3, (2, 500, 4), generator=torch.Generator().manual_seed(0)).half().to(device)
    for kind, settings in VARIANTS:
        value, gradient = value_and_gradient(partial(box_loss, kind), *edges, **settings)
        assert value.isfinite().all() and gradient.isfinite().all(), (kind, settings)


def test_flat_prediction_inside_its_target_is_told_to_grow(device):
    _, gradient = value_and_gradient(ciou_loss, box(device, 2, 5, 8, 5), box(device, 0, 0, 10, 10))
    assert gradient[0, 1] > 0 > gradient[0, 3]


def test_result_does_not_depend_on_scale(device):
    pred, target = (each.to(device) for each in pairs(50))
    for (kind, loss), scale in itertools.product(LOSSES.items(), (2.0**-19, 2.0**20)):
        value, gradient = value_and_gradient(loss, pred, target)
        scaled_value, scaled_gradient = value_and_gradient(loss, pred * scale, target * scale)
        assert_close(scaled_value, value, note=kind)
        assert_close(scaled_gradient * scale, gradient, note=kind)


def test_weights_for_each_box_or_each_coordinate_scale_value_and_gradient(device):
    for count, columns in itertools.product((1, 3, 4, 9), ((), (1,), (4,))):
        pred, target = pairs(count)
        weight = torch.rand(count, *columns, generator=torch.Generator().manual_seed(1))
        row = weight.view(count, -1).mean(1)
        right, grad, _ = reference.losses("ciou", pred, target)
        value, gradient = value_and_gradient(ciou_loss, pred.to(device), target.to(device), weight.to(device))
        assert_close(value, right * row)
        assert_close(gradient, grad * row[:, None])


def test_sum_and_mean_reduce_over_all_rows(device):
    for count in (5, 1100):
        pred, target = (each.to(device) for each in pairs(count))
        for weight in (None, torch.arange(count, device=device) % 3):
            rows, grad = value_and_gradient(ciou_loss, pred, target, weight)
            for reduction, divisor in (("sum", 1), ("mean", count)):
                value, gradient = value_and_gradient(ciou_loss, pred, target, weight, reduction)
                assert_close(value, rows.double().sum() / divisor)
                assert_close(gradient * divisor, grad)


def test_row_of_weight_zero_adds_exactly_zero_whatever_it_holds(device):
    pred = torch.tensor([[5, 6, 10, 7], [math.nan] * 4, [0, 0, math.inf, 1], [0, 0, 4, 2]], device=device)
    target = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [math.nan] * 4, [1, 0, 4, 3]], device=device)
    weight = torch.tensor([0.0, 0, 0, 1], device=device)
    for kind, loss in LOSSES.items():
        value, gradient = value_and_gradient(loss, pred, target, weight)
        assert value[:3].tolist() == [0] * 3 and gradient[:3].tolist() == [[0] * 4] * 3, kind
        assert loss(pred, target, weight, "sum") == value[3] > 0, kind
        assert loss(pred, target, weight * 0).tolist() == [0] * 4, kind


def test_nan_or_infinity_in_a_weighted_row_stays_visible_and_in_that_row(device):
    for (kind, loss), bad in itertools.product(LOSSES.items(), (math.nan, math.inf, -math.inf)):
        edges = torch.cat(pairs(9), 1)
        edges[range(8), range(8)] = bad
        value, gradient = value_and_gradient(loss, *edges.to(device).split(4, 1))
        assert value.isnan().tolist() == [True] * 8 + [False], (kind, bad)
        assert gradient[8].isfinite().all(), (kind, bad)
        assert gradient[: 8 if math.isnan(bad) else 4].isnan().any(1).all(), (kind, bad)


def test_no_boxes_give_a_zero_that_is_attached_to_the_graph(device):
    none = torch.zeros(0, 4, device=device)
    for reduction, weight in itertools.product(("none", "sum", "mean"), (None, none, none[:, 0])):
        value, gradient = value_and_gradient(ciou_loss, none, none, weight, reduction)
        assert value.tolist() == ([] if reduction == "none" else 0)
        assert gradient.shape == (0, 4)


def test_any_leading_shape_and_any_strides_give_the_same_rows(device):
    pred, target = (each.to(device) for each in pairs(24))
    weight = torch.linspace(0, 1, 24, device=device)
    rows, grad = value_and_gradient(ciou_loss, pred, target, weight)
    value, gradient = value_and_gradient(
        ciou_loss, pred.view(2, 3, 4, 4), target.view(2, 3, 4, 4), weight.view(2, 3, 4)
    )
    assert torch.equal(value, rows.view(2, 3, 4)) and torch.equal(gradient, grad.view(2, 3, 4, 4))
    assert torch.equal(ciou_loss(pred[5], target[5], weight[5]), rows[5])
    value, gradient = value_and_gradient(
        ciou_loss, pred.T.contiguous().T[::2], target[::2], weight[::2, None].expand(-1, 4)
    )
    assert torch.equal(value, rows[::2]) and torch.equal(gradient, grad[::2])


def test_half_precision_and_integer_boxes_are_computed_in_float32(device):
    pred, target = (each.to(device).round() for each in pairs(20))
    for dtype in (torch.float16, torch.bfloat16, torch.int32, torch.int64):
        a, b = pred.to(dtype), target.to(dtype)
        assert torch.equal(ciou_loss(a, b), ciou_loss(a.float(), b.float())), dtype


def test_box_overlap_is_one_minus_the_loss_of_each_pair(device):
    first, second = pairs(37)[0], pairs(37)[1][:29]
    for kind, settings in VARIANTS:
        if settings.get("power") != 0.5:
            right = [[1 - reference.loss(kind, a, b, **settings) for b in second.tolist()] for a in first.tolist()]
            assert_close(box_overlap(first.to(device), second.to(device), kind, **settings), right, note=kind)
    assert box_overlap(first[:0].to(device), second.to(device)).shape == (0, 29)
    assert box_overlap(first.to(device), second[:0].to(device)).shape == (37, 0)
