"""The losses beside other libraries and under torch's own machinery, and what they refuse."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torchvision import ops

import ciou_plugin
from ciou_plugin import box_overlap, ciou_loss, diou_loss, giou_loss
from ciou_plugin.ops import backends
from ciou_plugin.ops.loss_module import BoxLoss
from ciou_plugin.ops.loss_table import LOSSES as TABLE
from ciou_plugin.ops.losses import box_loss, siou_loss, wiou_loss
from tests.ops import reference
from tests.ops.helpers import LOSSES, VARIANTS, assert_close, python, refuses, value_and_gradient
from tools.benchmarks.boxes import pairs

PRED, TARGET = pairs(12)


def test_values_and_gradients_match_torchvision():
    pred, target = pairs(2000)
    for ours, options, theirs in [
        (ciou_loss, {"aspect_gate": 0}, ops.complete_box_iou_loss),
        (diou_loss, {}, ops.distance_box_iou_loss),
        (giou_loss, {}, ops.generalized_box_iou_loss),
    ]:
        for found, right in zip(
            value_and_gradient(ours, pred, target, **options), value_and_gradient(theirs, pred, target), strict=True
        ):
            assert_close(found, right)


@pytest.mark.host("mmdet")
def test_value_and_gradient_match_mmdetection_off_the_gate():
    from mmdet.models.losses.iou_loss import ciou_loss as theirs

    pred, target = pairs(2000)
    off_edge = (LOSSES["iou"](pred, target) - 0.5).abs() > 1e-4
    pred, target = pred[off_edge], target[off_edge]
    for found, right in zip(
        value_and_gradient(ciou_loss, pred, target),
        value_and_gradient(theirs, pred, target, reduction="none"),
        strict=True,
    ):
        assert_close(found, right)


@pytest.mark.host("mmdet")
def test_siou_is_mmdetections_with_neg_gamma():
    from mmdet.models.losses import SIoULoss

    pred, target = (each.double() for each in pairs(2000))
    theirs = SIoULoss(1e-12, "none", neg_gamma=True)
    for found, right in zip(*(value_and_gradient(loss, pred, target) for loss in (siou_loss, theirs)), strict=True):
        assert_close(found, right, 1e-8)


@pytest.mark.parametrize("name", LOSSES)
def test_float64_boxes_keep_their_precision(name):
    pred, target = (each.double() for each in pairs(100))
    value, gradient = value_and_gradient(LOSSES[name], pred, target.float())
    right, grad, _ = reference.losses(TABLE[name].kind, pred, target, **TABLE[name].settings)
    assert value.dtype == gradient.dtype == torch.float64
    assert_close(value, right, 1e-14)
    assert_close(gradient, grad, 1e-8)  # as near as the reference's differences come


@pytest.mark.parametrize("name", LOSSES)
def test_gradcheck_holds_where_the_terms_with_no_gradient_are_held_still(name):
    """CIoU and WIoU leave terms out of their gradient, so for them the differences are taken of the reference."""
    row, (pred, target) = TABLE[name], (each[:6].double() for each in (PRED, TARGET))
    mean = LOSSES["iou"](pred, target).mean().item()

    def held(moved):
        value = LOSSES[name](moved, target)
        if row.kind not in ("ciou", "wiou"):
            return value
        rows = zip(moved.tolist(), pred.tolist(), target.tolist(), strict=True)
        right = [reference.loss(row.kind, a, b, (start, b), mean=mean, **row.settings) for a, start, b in rows]
        return value - value.detach() + value.new_tensor(right)

    assert torch.autograd.gradcheck(held, pred.clone().requires_grad_())


@given(st.lists(st.integers(-3, 3), min_size=320, max_size=320), st.sampled_from(VARIANTS))
def test_kernel_agrees_with_autograd_where_edges_coincide_or_boxes_are_empty_or_inverted(edges, variant):
    pred, target = torch.tensor(edges, dtype=torch.float32).view(2, -1, 4)
    loss = partial(box_loss, variant[0], **variant[1])
    found, right = value_and_gradient(loss, pred, target), value_and_gradient(loss, pred, target.requires_grad_())
    assert_close(found[0], right[0])
    assert_close(found[1], right[1], 1e-5)


def test_scale_and_an_upstream_factor_multiply_the_gradient():
    value, grad = value_and_gradient(ciou_loss, PRED, TARGET, reduction="sum")
    scaled = value_and_gradient(lambda *boxes: 3 * BoxLoss().scaled(*boxes, None, "sum", 0.5), PRED, TARGET)
    assert_close(scaled[0], 1.5 * value)
    assert_close(scaled[1], 1.5 * grad)


def test_wiou_takes_a_running_mean_that_may_change_before_the_backward_pass():
    right, grad, _ = reference.losses("wiou", PRED, TARGET, mean=0.25)
    assert_close(wiou_loss(PRED, TARGET, running_mean=0.25), right)
    pred, mean = PRED.clone().requires_grad_(), torch.tensor(0.25)
    value = wiou_loss(pred, TARGET, reduction="sum", running_mean=mean)
    mean.fill_(1)
    assert_close(torch.autograd.grad(value, pred, create_graph=True)[0], grad)


def test_second_derivatives_match_finite_differences():
    boxes = [each[:4].double().requires_grad_() for each in (PRED, TARGET)]
    assert torch.autograd.gradgradcheck(diou_loss, boxes)  # CIoU's α is not differentiated, by definition


def test_gradient_that_is_itself_differentiable_has_the_same_value():
    pred = PRED.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(ciou_loss(pred, TARGET, reduction="sum"), pred, create_graph=True)
    assert_close(gradient, value_and_gradient(ciou_loss, PRED, TARGET)[1])
    (curvature,) = torch.autograd.grad(gradient.square().sum(), pred)
    assert curvature.isfinite().all() and curvature.any()


def test_second_backward_pass_gives_the_same_gradient_when_the_target_comes_from_the_prediction():
    pred = PRED.clone().requires_grad_()
    value = ciou_loss(pred, pred * 1.1, reduction="mean") * 2
    (first,) = torch.autograd.grad(value, pred, retain_graph=True)
    assert_close(torch.autograd.grad(value, pred)[0], first)


def test_target_alone_or_the_weight_may_require_a_gradient():
    grad = value_and_gradient(lambda target: ciou_loss(PRED, target), TARGET)[1]
    assert_close(grad, reference.losses("ciou", PRED, TARGET)[2])
    grad = value_and_gradient(lambda weight: ciou_loss(PRED, TARGET, weight), torch.ones(12))[1]
    assert_close(grad, ciou_loss(PRED, TARGET))


def test_transforms_and_forward_mode_work():
    value, grad = value_and_gradient(ciou_loss, PRED, TARGET)
    assert_close(torch.vmap(ciou_loss)(PRED, TARGET), value)
    assert_close(torch.func.grad(ciou_loss)(PRED, TARGET, reduction="sum"), grad)
    jacobian = torch.autograd.functional.jacobian(lambda pred: ciou_loss(pred, TARGET), PRED, vectorize=True)
    assert_close(jacobian.sum(0), grad)
    with forward_ad.dual_level():
        dual = ciou_loss(forward_ad.make_dual(PRED, torch.ones_like(PRED)), TARGET)
        assert_close(forward_ad.unpack_dual(dual).tangent, grad.sum(1))


@pytest.mark.filterwarnings("ignore")
def test_traced_loss_follows_new_inputs_of_another_size():
    traced = torch.jit.trace(lambda pred, target: ciou_loss(pred, target, reduction="mean"), (PRED, TARGET))
    assert_close(traced(*pairs(30, seed=1)), ciou_loss(*pairs(30, seed=1), reduction="mean"))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_loss_is_one_graph_with_the_same_result(backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    torch.compiler.reset()
    compiled = torch.compile(ciou_loss, backend=backend, fullgraph=True)
    arguments = PRED, TARGET, torch.arange(12.0) % 3, "mean"
    for found, right in zip(
        value_and_gradient(compiled, *arguments), value_and_gradient(ciou_loss, *arguments), strict=True
    ):
        assert_close(found, right)


def test_autocast_and_inference_mode_change_nothing():
    right = ciou_loss(PRED, TARGET)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(value_and_gradient(ciou_loss, PRED, TARGET)[0], right)
    with torch.inference_mode():
        assert torch.equal(ciou_loss(PRED.clone(), TARGET), right)


def test_device_with_no_kernel_is_served_by_torch():
    value = ciou_loss(PRED.to("meta"), TARGET.to("meta"))
    assert value.is_meta and value.shape == (12,)


def test_route_for_a_gpu_with_no_triton_gives_the_same_result(monkeypatch):
    right = value_and_gradient(ciou_loss, PRED, TARGET, torch.arange(12), "mean")
    monkeypatch.setattr(backends, "choose", lambda job, *tensors: partial(backends.by_way_of_cpu, job))
    assert all(map(torch.equal, value_and_gradient(ciou_loss, PRED, TARGET, torch.arange(12), "mean"), right))
    assert torch.equal(ciou_loss(PRED, TARGET, torch.arange(12), "mean"), right[0])


def test_box_overlap_is_differentiable():
    grad = value_and_gradient(lambda *boxes: box_overlap(*boxes).diagonal(), PRED, TARGET)[1]
    assert_close(grad, -reference.losses("ciou", PRED, TARGET)[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pred": PRED.numpy()}, "pred is a ndarray.*torch.as_tensor"),
        ({"pred": torch.zeros(12, 5)}, r"pred has shape \(12, 5\).*\(\.\.\., 4\)"),
        ({"pred": torch.tensor(1.0)}, r"pred has shape \(\)"),
        ({"pred": PRED.to_sparse()}, "pred is sparse"),
        ({"target": TARGET[:1]}, r"target has shape \(1, 4\) and pred \(12, 4\)"),
        ({"target": TARGET.to("meta")}, "target is on meta"),
        ({"weight": torch.ones(4)}, r"weight has shape \(4,\).*\(12,\) or \(12, 4\)"),
        ({"weight": "sum"}, "weight is a str"),
        ({"reduction": "average"}, "reduction is 'average'.*'none', 'mean' or 'sum'"),
        ({"aspect_gate": 1.5}, "aspect_gate is 1.5.*from 0 to 1"),
        ({"aspect_gate": None}, "aspect_gate is None"),
        ({"power": 0}, "power is 0.*from 0.5 to 10"),
        ({"power": [3]}, r"power is \[3\]"),
    ],
)
def test_bad_input_is_named(change, message):
    with refuses(message):
        ciou_loss(**{"pred": PRED, "target": TARGET, **change})


def test_box_overlap_names_bad_input():
    with refuses("No loss is called 'CIoU'.* ciou,"):
        box_overlap(PRED, TARGET, "CIoU")
    with refuses(r"boxes2 has shape \(4,\)"):
        box_overlap(PRED, TARGET[0])


def test_setting_that_the_loss_would_not_read_is_refused():
    for call, message in [
        (partial(box_overlap, kind="diou", aspect_gate=0), "'diou' has no setting 'aspect_gate', only power"),
        (partial(box_overlap, kind="wiou", version=3), "cannot rank.*version=1"),
        (partial(box_loss, "wiou", power=3), "'wiou' has no setting 'power'"),
        (partial(box_loss, "wiou", momentum=0.1), "use BoxLoss"),
        (partial(wiou_loss, version=2), "version is 2, but must be 1 or 3"),
        (partial(wiou_loss, version=1, running_mean=0.5), "remove running_mean"),
        (lambda *boxes: BoxLoss("wiou", version=1, momentum=0.1), "remove momentum"),
    ]:
        with refuses(message):
            call(PRED, TARGET)


# Not symmetric: how far the box is wider than its target, as a share of the enclosing box.
NEW_KIND = """
from ciou_plugin.ops.geometry.terms import not_negative

def wide_penalty(x, y, iou, union, settings):
    return settings.strength * ratio(not_negative(x.side - x.target_side), x.enclosing)

def wide_penalty_grad(x, y, iou, union, settings):
    by_w = where(x.side < x.target_side, 0.0, ratio(1.0, x.enclosing) * settings.strength)
    by_enclosing = -ratio(wide_penalty(x, y, iou, union, settings), x.enclosing)
    return 0.0, 0.0, ByLengths(by_w, by_enclosing, 0.0), ByLengths(0.0, 0.0, 0.0)
"""
USE_OF_NEW_KIND = """
import torch
from ciou_plugin import BoxLoss, box_loss, box_overlap
pred, target = torch.tensor([[0.0, 0, 8, 2]], requires_grad=True), torch.tensor([[1.0, -1, 5, 3]])
value = box_loss("wide", pred, target, strength=0.5)
assert type(value.grad_fn).__name__ == "_FusedBackward"
by_autograd = BoxLoss("wide", strength=0.5)(pred, target.clone().requires_grad_())
torch.testing.assert_close(*(torch.autograd.grad(each, pred) for each in (value, by_autograd)))
print(value.item(), 1 - box_overlap(target, pred.detach(), "wide").item())
"""


def test_loss_with_a_setting_of_its_own_is_added_in_two_files(tmp_path):
    package = tmp_path / "ciou_plugin"
    shutil.copytree(Path(ciou_plugin.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    table, formulas = package / "ops" / "loss_table.py", package / "ops" / "geometry" / "penalties.py"
    text = table.read_text("utf-8").replace("\nKINDS = {", '\nKINDS = {"wide": ("strength",),')
    table.write_text(text.replace("_SETTINGS = {", '_SETTINGS = {"strength": (1.0, check_fraction),'), "utf-8")
    formulas.write_text(formulas.read_text("utf-8") + NEW_KIND, "utf-8")
    values = python("-c", USE_OF_NEW_KIND, cwd=tmp_path).split()
    assert [float(each) for each in values] == pytest.approx([2 / 3 + 0.25, 2 / 3])
