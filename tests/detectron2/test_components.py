from dataclasses import replace

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st

from ciou_plugin import cluster_nms, giou_loss
from ciou_plugin.detectron2 import CIoUOutputLayers, ClusterNMS
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions
from tests.detectron2 import models
from tests.ops.helpers import changed_options

every_detector = pytest.mark.parametrize("name", models.STOCK)
every_yaml_detector = pytest.mark.parametrize("name", [name for name in models.STOCK if name != "fcos"])
STOCK_LOSS = (
    "MODEL.RPN.BBOX_REG_LOSS_TYPE={0}",
    "MODEL.RPN.BBOX_REG_LOSS_WEIGHT=2",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE={0}",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT=10",
    "MODEL.RETINANET.BBOX_REG_LOSS_TYPE={0}",
)


def box_gradients(model, losses):
    """Of the total loss, for each layer that predicts boxes."""
    layers = [p for name, p in model.named_parameters() if name.endswith(("bbox_pred.weight", "anchor_deltas.weight"))]
    return torch.autograd.grad(sum(losses.values()), layers)


def watch_nms(model):
    calls = []
    for module in model.modules():
        if isinstance(module, ClusterNMS):
            module.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    return calls


@every_detector
def test_our_loss_alone_supplies_the_box_gradient(name):
    def gradients(factor):
        model = models.model_with_rpn(name, "ciou")
        for part in model.modules():
            if getattr(part, "box_loss", None) is not None:
                part.box_loss.register_forward_hook(lambda _, __, loss: factor * loss)
        return box_gradients(model, models.losses(model))

    plain, doubled = gradients(1), gradients(2)
    assert len(plain) == {"retinanet": 1, "fcos": 1, "cascade_rcnn": 4}.get(name, 2)
    for once, twice in zip(plain, doubled, strict=True):
        assert once.isfinite().all() and once.abs().max() > 0
        torch.testing.assert_close(twice, 2 * once, atol=0, rtol=1e-5)


@every_yaml_detector
@pytest.mark.parametrize(("ours", "theirs"), [("ciou-ungated", "ciou"), ("giou", "giou")])
def test_losses_and_gradients_equal_detectron2s_own(name, ours, theirs):
    stock = models.model(name, Swap(), *(option.format(theirs) for option in STOCK_LOSS))
    swapped = models.model_with_rpn(name, ours)
    assert "CIoU" in repr(swapped) and "CIoU" not in repr(stock)
    expected, found = models.losses(stock), models.losses(swapped)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(box_gradients(swapped, found), box_gradients(stock, expected), atol=1e-5, rtol=1e-3)


def test_fcos_divides_and_weighs_our_loss_as_it_does_its_own():
    ours = models.model("fcos", Swap("iou", 3.0))
    ours.box_loss.register_forward_hook(lambda _, boxes, __: giou_loss(*boxes).sum())  # the stock FCOS has no other
    expected, found = models.losses(models.model("fcos")), models.losses(ours)
    torch.testing.assert_close(found, expected | {"loss_fcos_loc": 3 * expected["loss_fcos_loc"]})


def test_fcos_trains_from_the_empty_boxes_that_it_starts_with():
    model = models.model("fcos", Swap("ciou-ungated"))
    torch.nn.init.zeros_(model.head.bbox_pred.bias)
    (gradient,) = box_gradients(model, models.losses(model))
    assert gradient.isfinite().all() and gradient.abs().max() > 0


@pytest.mark.parametrize("name", ["faster_rcnn", "cascade_rcnn", "retinanet"])
def test_a_batch_with_no_object_gives_a_zero_gradient_to_every_box_layer(name):
    model = models.model(name, Swap("ciou"))
    assert not any(each.any() for each in box_gradients(model, models.losses(model, models.batch(boxes=()))))


@every_detector
def test_merged_boxes_reach_the_instances(name):
    model = models.model(name, Swap(nms=RECIPE_NMS))
    calls = watch_nms(model)
    found = models.detections(model)
    ((candidates, _, limit, threshold),) = calls
    before = candidates.pred_boxes.tensor
    boxes, scores, keep = cluster_nms(
        before,
        candidates.scores,
        candidates.pred_classes,
        **changed_options(RECIPE_NMS),
        min_score=threshold,
        max_num=limit,
    )
    shown = Boxes(boxes.clamp(0, 64)).nonempty()
    assert torch.equal(found.pred_boxes.tensor, boxes.clamp(0, 64)[shown])
    assert torch.equal(found.scores, scores[shown])
    assert torch.equal(found.pred_classes, candidates.pred_classes[keep][shown])
    to_nearest_candidate = torch.cdist(found.pred_boxes.tensor, before.clamp(0, 64), p=1).min(dim=1).values
    assert to_nearest_candidate.max() > 0.01


@pytest.mark.parametrize(
    ("name", "part"), [("mask_rcnn", "mask"), ("cascade_rcnn", "mask"), ("keypoint_rcnn", "keypoint")]
)
def test_masks_and_keypoints_are_computed_from_the_merged_boxes(name, part):
    model, pooled = models.model(name, Swap(nms=RECIPE_NMS)), []
    pooler = getattr(model.roi_heads, f"{part}_pooler")
    pooler.register_forward_pre_hook(lambda _, arguments: pooled.append(arguments[1][0].tensor.clone()))
    found = models.detections(model)
    assert torch.equal(pooled[0], found.pred_boxes.tensor)
    assert len(found.get(f"pred_{part}s")) == len(found) > 0


@every_detector
def test_plain_iou_nms_predicts_what_the_stock_model_does_from_the_same_seed(name):
    stock = models.model(name)
    ours = models.model(
        name, Swap("ciou", nms=NMSOptions(criterion="iou", iou_threshold=0.6 if name == "fcos" else 0.5))
    )
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)  # so stock checkpoints load too
    calls = watch_nms(ours)
    expected, found = models.detections(stock), models.detections(ours)
    assert len(calls[0][0]) > len(found) > 3
    assert found.get_fields().keys() == expected.get_fields().keys()
    for field, value in expected.get_fields().items():
        mine = found.get(field)
        torch.testing.assert_close(getattr(mine, "tensor", mine), getattr(value, "tensor", value))


@given(st.integers(0, 2**31), st.lists(st.integers(0, 12), min_size=1, max_size=3), st.booleans(), st.integers(-1, 9))
def test_output_layers_with_plain_nms_equal_the_stock_ones_on_any_batch(seed, counts, agnostic, limit):
    torch.manual_seed(seed)
    arguments = {
        "box2box_transform": Box2BoxTransform((10.0, 10.0, 5.0, 5.0)),
        "num_classes": 3,
        "cls_agnostic_bbox_reg": agnostic,
        "test_score_thresh": 0.2,
        "test_topk_per_image": limit,
    }
    stock = FastRCNNOutputLayers(ShapeSpec(channels=2), **arguments)
    ours = CIoUOutputLayers(ShapeSpec(channels=2), nms=ClusterNMS(criterion="iou"), **arguments)
    corners = [torch.rand(count, 2) * 12 for count in counts]
    proposals = [Instances((30, 28), proposal_boxes=Boxes(torch.cat([each, each + 20], 1))) for each in corners]
    predictions = torch.randn(sum(counts), 4), torch.randn(sum(counts), 4 if agnostic else 12)
    found, origins = ours.inference(predictions, proposals)
    for index, count in enumerate(counts):
        if count == 0:  # which the stock layers cannot take
            assert len(found[index]) == 0
            continue
        own_share = tuple(each.split(counts)[index] for each in predictions)
        (expected,), (rows,) = stock.inference(own_share, [proposals[index]])
        torch.testing.assert_close(found[index].pred_boxes.tensor, expected.pred_boxes.tensor)
        torch.testing.assert_close(found[index].scores, expected.scores)
        assert torch.equal(found[index].pred_classes, expected.pred_classes) and torch.equal(origins[index], rows)


def test_the_nms_follows_the_detectors_threshold_unless_it_has_its_own():
    boxes = Boxes(torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 7]]))
    pair = Instances((10, 10), pred_boxes=boxes, scores=torch.tensor([0.9, 0.8]), pred_classes=torch.zeros(2).long())
    assert [len(ClusterNMS()(pair, threshold, -1)[0]) for threshold in (0.5, 0.8)] == [1, 2]
    assert len(ClusterNMS(iou_threshold=0.8)(pair, 0.5, -1)[0]) == 2
    assert len(ClusterNMS(iou_threshold=0.8, max_num=1)(pair, 0.5, 100)[0]) == 1


def test_an_unknown_loss_is_refused_when_the_model_is_built():
    with pytest.raises(UserError, match="'xiou'"):
        models.model("retinanet", Swap(nms=RECIPE_NMS), "MODEL.RETINANET.BBOX_REG_LOSS_TYPE=xiou")


@every_detector
@pytest.mark.parametrize("threshold", [0.05, 0.3, 0.7])
def test_no_box_comes_out_below_a_threshold_that_is_set_on_the_built_model(name, threshold):
    nms = replace(RECIPE_NMS, sigma=0.05)  # so that some box falls below the lowest threshold

    def scores(nms):
        model = models.model(name, Swap(nms=nms))
        for part in model.modules():
            if hasattr(part, "test_score_thresh"):
                part.test_score_thresh = threshold
                part.test_topk_per_image = part.max_detections_per_image = 1000
        for key, bias in model.named_parameters():
            if key.endswith(("cls_score.bias", "ctrness.bias")):
                bias.data[0] = 4.0  # sure of one class, so that its boxes pass and then decay
        return models.detections(model).scores

    assert scores(replace(nms, min_score=0.0)).min() < threshold < scores(nms).min()


def test_fcos_builds_with_its_group_norm():
    head = models.model("fcos", Swap("ciou", nms="ours"), "model.head.norm=GN").head
    assert [layer.num_groups for layer in head.cls_subnet if isinstance(layer, torch.nn.GroupNorm)] == [32]
