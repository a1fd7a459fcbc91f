import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.losses import CIoULoss, DIoULoss, GIoULoss
from mmdet.models.task_modules import IoUCost, MaxIoUAssigner
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures.bbox import HorizontalBoxes, bbox_overlaps
from mmengine.structures import InstanceData

from ciou_plugin import box_overlap, ciou_loss
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.mmdet import CompleteIoUCost, CompleteIoULoss
from ciou_plugin.mmdet.loss import CompleteIoUOverlaps2D
from ciou_plugin.ops.loss_table import LOSSES
from tests.mmdet.shrunken import batch, build, losses, shrink, stock


def pairs(count, seed=0):
    random = torch.Generator().manual_seed(seed)
    corners, sides = torch.rand(2, count, 2, generator=random) * 50
    target = torch.cat([corners, corners + sides + 20], 1)
    return (target + torch.randn(count, 4, generator=random) * 3).requires_grad_(), target


@given(
    kinds=st.sampled_from([("ciou", CIoULoss), ("diou", DIoULoss), ("giou", GIoULoss)]),
    count=st.sampled_from([1, 3, 4, 50]),
    columns=st.sampled_from([None, (), (4,)]),
    avg_factor=st.sampled_from([None, 7, 2.5, torch.tensor(3.0)]),
    override=st.sampled_from([None, "none", "mean", "sum"]),
    seed=st.integers(0, 99),
)
def test_value_and_gradient_follow_the_hosts_contract(kinds, count, columns, avg_factor, override, seed):
    pred, target = pairs(count, seed)
    weight = None if columns is None else torch.rand(count, *columns, generator=torch.Generator().manual_seed(seed))
    call = dict(weight=weight, avg_factor=None if override == "sum" else avg_factor, reduction_override=override)
    ours, theirs = (
        loss(pred, target, **call) for loss in (CompleteIoULoss(kinds[0], loss_weight=2), kinds[1](1e-9, "mean", 2))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), pred) for loss in (ours, theirs)), rtol=1e-3, atol=1e-5
    )


def test_aspect_gate_reaches_the_loss():
    pred, target = torch.tensor([[0.0, 0, 10, 40]]), torch.tensor([[0.0, 0, 40, 10]])
    assert CompleteIoULoss()(pred, target).item() == pytest.approx(0.997768, abs=1e-5)
    assert CompleteIoULoss(aspect_gate=0)(pred, target).item() == pytest.approx(1.166235, abs=1e-5)


def test_perfect_prediction_has_zero_loss():
    _, target = pairs(5)
    assert CompleteIoULoss()(target.clone(), target).item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("shape", [(4,), (4, 4)])
def test_zero_weights_give_one_zero_for_each_box_whatever_the_targets_hold(shape):
    pred, target = pairs(4)
    loss = CompleteIoULoss()(pred, -target, torch.zeros(shape), avg_factor=3, reduction_override="none")
    assert loss.tolist() == [0] * 4
    assert not torch.autograd.grad(loss.sum(), pred)[0].any()


@pytest.mark.parametrize("avg_factor", [None, 0, torch.tensor(0.0)])
def test_no_boxes_give_a_zero_that_is_attached_to_the_graph(avg_factor):
    pred, target = pairs(0)
    loss = CompleteIoULoss()(pred, target, avg_factor=avg_factor)
    assert loss.item() == 0
    assert torch.autograd.grad(loss, pred)[0].shape == (0, 4)


def test_encoded_deltas_are_refused_also_after_many_that_are_zero():
    loss = CompleteIoULoss()
    loss(torch.zeros(500, 4), torch.zeros(500, 4))
    with pytest.raises(UserError, match=r"reg_decoded_bbox=True.*loss_iou"):
        loss(torch.zeros(1, 4), torch.tensor([[0.1, 0.1, -0.2, 0.2]]), torch.ones(1, 4))


def test_the_check_ends_after_enough_boxes_and_leaves_no_state():
    loss, (pred, target) = CompleteIoULoss(reduction="none"), pairs(64)
    loss(pred, target - 100)
    assert torch.equal(loss(pred, -target), ciou_loss(pred, -target))
    assert not loss.state_dict()


@pytest.mark.parametrize("name", ["retinanet/retinanet_r50_fpn_1x_coco", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco"])
def test_a_real_head_without_the_flag_is_caught(name):
    cfg = shrink(stock(name, Swap("ciou")))
    cfg.model.get("roi_head", cfg.model).bbox_head.reg_decoded_bbox = False
    model = build(cfg)
    with pytest.raises(UserError, match="reg_decoded_bbox=True"):
        for seed in range(10):  # an untrained RPN seldom gives a positive proposal
            losses(model, batch(seed=seed))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(kind="xiou"), "No loss is called 'xiou'"),
        (dict(reduction="avg"), "reduction is 'avg'"),
        (dict(kind="diou", aspect_gate=0), "no setting 'aspect_gate'"),
        (dict(beta=1.0), "_delete_=True"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        CompleteIoULoss(**settings)


def test_avg_factor_with_sum_is_refused():
    with pytest.raises(UserError, match="reduction='mean'"):
        CompleteIoULoss(reduction="sum")(*pairs(2), avg_factor=2)


@pytest.mark.parametrize("objects", [0, 5])
def test_matching_cost_is_minus_the_similarity(objects):
    pred, truth = InstanceData(bboxes=pairs(9)[0].detach()), InstanceData(bboxes=pairs(objects, 1)[1])
    torch.testing.assert_close(CompleteIoUCost(weight=2.0)(pred, truth), -2 * box_overlap(pred.bboxes, truth.bboxes))
    torch.testing.assert_close(CompleteIoUCost("giou", weight=2.0)(pred, truth), IoUCost("giou", 2.0)(pred, truth))


@pytest.mark.parametrize("row", LOSSES.values(), ids=LOSSES)
def test_every_row_of_the_table_builds_as_a_loss_and_as_its_cost(row):
    (pred, target), keywords = pairs(6), {"kind": row.kind, **row.settings}
    loss = MODELS.build({"type": "CompleteIoULoss", "reduction": "none", **keywords})
    cost = TASK_UTILS.build({"type": "CompleteIoUCost", **keywords})
    matched_by = CompleteIoULoss("wiou", reduction="none", version=1) if row.kind == "wiou" else loss
    costs = cost(InstanceData(bboxes=pred), InstanceData(bboxes=target))
    torch.testing.assert_close(costs.diagonal() + 1, matched_by(pred, target))
    assert torch.autograd.grad(loss(pred, target).sum(), pred)[0].any(1).all()


def test_mmengine_saves_and_loads_the_running_mean_and_misses_it_in_no_stock_checkpoint():
    from mmengine.runner import load_state_dict

    trained, resumed = (torch.nn.Sequential(CompleteIoULoss("wiou")) for _ in range(2))
    pred, target = pairs(9)
    trained[0](pred.requires_grad_(), target).backward()
    load_state_dict(resumed, trained.state_dict(), strict=True)
    assert resumed[0].wiou_mean == trained[0].wiou_mean < 1
    load_state_dict(resumed, {}, strict=True)
    load_state_dict(torch.nn.Sequential(CompleteIoULoss()), trained.state_dict(), strict=True)


def test_iou_calculator_gives_ciou_from_0_to_1_in_every_form_that_assigners_ask_for():
    first, second = pairs(9)[0].detach(), pairs(9, 1)[1]
    calculator, right = CompleteIoUOverlaps2D(aspect_gate=0), box_overlap(first, second, aspect_gate=0)
    assert (right < 0).any() and not torch.equal(right, box_overlap(first, second))
    right = right.clamp(min=0)
    torch.testing.assert_close(calculator(HorizontalBoxes(first), torch.cat([second, torch.ones(9, 1)], 1)), right)
    torch.testing.assert_close(calculator(first, second, is_aligned=True), right.diagonal())
    torch.testing.assert_close(calculator(first[None], second[None]), right[None])
    assert torch.equal(calculator(first, second, mode="iof"), bbox_overlaps(first, second, "iof"))
    assert calculator(first, torch.zeros(0)).shape == (9, 0)
    assert calculator(first.half(), second.half()).dtype == torch.float16


def test_thin_object_whose_ciou_is_below_0_for_every_anchor_gets_only_its_best_anchor():
    anchors = torch.tensor([[0.0, 0, 32, 32], [0, 0, 64, 64], [100, 100, 132, 132]])
    truth = InstanceData(bboxes=torch.tensor([[2.0, 2, 3, 10]]), labels=torch.tensor([0]))
    assert (box_overlap(anchors, truth.bboxes) < 0).all()
    assigner = MaxIoUAssigner(0.5, 0.4, min_pos_iou=0, iou_calculator=dict(type="mmdet.CompleteIoUOverlaps2D"))
    assert assigner.assign(InstanceData(priors=anchors), truth).gt_inds.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "name",
    [
        "retinanet/retinanet_r50_fpn_1x_coco",
        "atss/atss_r50_fpn_1x_coco",
        "tood/tood_r50_fpn_1x_coco",
        "yolox/yolox_tiny_8xb8-300e_coco",
        "rtmdet/rtmdet_tiny_8xb32-300e_coco",
    ],
)
def test_real_assigners_train_with_the_iou_calculator(name):
    cfg = shrink(stock(name, Swap()))
    cfg.model.train_cfg.assigner.iou_calculator = dict(type="CompleteIoUOverlaps2D", aspect_gate=0)
    cfg.model.train_cfg.update({"initial_epoch": 0} if "tood" in name else {})
    model = build(cfg)
    assigner = getattr(model.bbox_head, "alignment_assigner", model.bbox_head.assigner)
    assert isinstance(assigner.iou_calculator, CompleteIoUOverlaps2D)
    total, parts = model.parse_losses(losses(model, batch()))
    assert total.isfinite() and parts["loss_bbox"] > 0
