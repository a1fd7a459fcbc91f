"""Every family of heads that `adapt` accepts, shrunken, trains through our loss and predicts through our NMS."""

import re

import numpy as np
import pytest
import torch
from mmdet.models.losses import GIoULoss
from mmengine import Config

from ciou_plugin import cluster_nms
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.mmdet import CompleteIoULoss, dispatch
from ciou_plugin.mmdet.config.parts import DetectorParts
from ciou_plugin.mmdet.config.report import report
from ciou_plugin.mmdet.families import HEADS
from ciou_plugin.ops.options import NMSOptions
from tests.mmdet.shrunken import CLASSES, SIZE, batch, build, losses, predict, replayed, shrink, stock
from tests.ops.helpers import changed_options

ANY_CONFIG = Config(dict(model={}))
NMS = dict(decay="distance", merge_threshold=0.3, min_score=0.0)  # low, so that untrained boxes merge
BOTH = [
    "atss/atss_r50_fpn_1x_coco",
    "autoassign/autoassign_r50-caffe_fpn_1x_coco",
    "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco",
    "centernet/centernet-update_r50-caffe_fpn_ms-1x_coco",
    "condinst/condinst_r50_fpn_ms-poly-90k_coco_instance",
    "ddod/ddod_r50_fpn_1x_coco",
    "double_heads/dh-faster-rcnn_r50_fpn_1x_coco",
    "faster_rcnn/faster-rcnn_r50_fpn_ohem_1x_coco",
    "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco",
    "fsaf/fsaf_r50_fpn_1x_coco",
    "gfl/gfl_r50_fpn_1x_coco",
    "guided_anchoring/ga-retinanet_r50_fpn_1x_coco",
    "htc/htc-without-semantic_r50_fpn_1x_coco",
    "mask_rcnn/mask-rcnn_r50_fpn_1x_coco",
    "paa/paa_r50_fpn_1x_coco",
    "reppoints/reppoints-moment_r50_fpn_1x_coco",
    "retinanet/retinanet_r50_fpn_1x_coco",
    "rtmdet/rtmdet-ins_tiny_8xb32-300e_coco",
    "rtmdet/rtmdet_tiny_8xb32-300e_coco",
    "scnet/scnet_r50_fpn_1x_coco",
    "ssd/ssd300_coco",
    "tood/tood_r50_fpn_1x_coco",
    "tridentnet/tridentnet_r50-caffe_1x_coco",
    "vfnet/vfnet_r50_fpn_1x_coco",
    "yolact/yolact_r50_1xb8-55e_coco",
    "yolo/yolov3_d53_8xb8-320-273e_coco",
    "yolof/yolof_r50-c5_8xb8-1x_coco",
    "yolox/yolox_nano_8xb8-300e_coco",
]
LOSS_ONLY = [
    "cascade_rpn/cascade-rpn_r50-caffe_fpn_1x_coco",
    "conditional_detr/conditional-detr_r50_8xb2-50e_coco",
    "dab_detr/dab-detr_r50_8xb2-50e_coco",
    "ddq/ddq-detr-4scale_r50_8xb2-12e_coco",
    "deformable_detr/deformable-detr_r50_16xb2-50e_coco",
    "detr/detr_r50_8xb2-150e_coco",
    "dino/dino-4scale_r50_8xb2-12e_coco",
    "guided_anchoring/ga-rpn_r50_fpn_1x_coco",
    "rpn/rpn_r50_fpn_1x_coco",
    "sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco",
]
NMS_ONLY = [
    "cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco",
    "dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco",
    "foveabox/fovea_r50_fpn_4xb4-1x_coco",
    "free_anchor/freeanchor_r50_fpn_1x_coco",
    "grid_rcnn/grid-rcnn_r50_fpn_gn-head_1x_coco",
    "pisa/faster-rcnn_r50_fpn_pisa_1x_coco",
    "pisa/retinanet-r50_fpn_pisa_1x_coco",
    "pisa/ssd300_pisa_coco",
    "sabl/sabl-faster-rcnn_r50_fpn_1x_coco",
    "sabl/sabl-retinanet_r50_fpn_1x_coco",
]
NOT_REPLAYED = ("paa", "tridentnet", "grid_rcnn")  # these go on changing the boxes after the NMS


def adapted_config(name):
    return shrink(stock(name, Swap("ciou", nms=NMSOptions(**NMS))))


def adapted(name):
    return build(adapted_config(name))


def test_these_configs_cover_every_family_that_takes_something():
    covered = {id(DetectorParts(stock(name)).head.family) for name in BOTH + LOSS_ONLY + NMS_ONLY}
    missing = [
        cls for cls, family in HEADS.items() if id(family) not in covered and not (family.no_loss and family.no_nms)
    ]
    assert missing == []


@pytest.mark.parametrize("name", BOTH + LOSS_ONLY)
def test_training_step_reaches_the_box_branch_through_our_loss(name):
    model, results, reached = adapted(name), {}, set()

    def watch(module, args, kwargs, result):
        assert args[0].dim() == 2
        if result.requires_grad:
            results.setdefault(module, []).append(result.sum())
            result.register_hook(lambda gradient: reached.add(module))
        if len(args[0]) and result.dim() == 0:  # the head's call means the same to us as to the host's own loss
            settings = dict(reduction=module.reduction, loss_weight=module.loss_weight)
            ours, theirs = CompleteIoULoss("giou", **settings), GIoULoss(eps=1e-12, **settings)
            torch.testing.assert_close(ours(*args, **kwargs), theirs(*args, **kwargs), rtol=1e-3, atol=1e-5)

    ours = [module for module in model.modules() if isinstance(module, CompleteIoULoss)]
    for module in ours:
        module.register_forward_hook(watch, with_kwargs=True)
    total, _ = model.parse_losses(losses(model, batch()))
    assert ours and set(results) == set(ours)

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for module in ours:
        gradients = torch.autograd.grad(sum(results[module]), weights, retain_graph=True, allow_unused=True)
        assert any(gradient is not None and gradient.abs().sum() > 0 for gradient in gradients)
    reached.clear()
    total.backward()
    assert reached == set(ours)
    assert total.isfinite() and all(weight.grad.isfinite().all() for weight in weights if weight.grad is not None)


@pytest.mark.parametrize("name", [name for name in BOTH + NMS_ONLY if not name.startswith(NOT_REPLAYED)])
def test_detections_are_those_of_cluster_nms_on_the_candidates(name):
    model = adapted(name)
    found, calls = predict(model, batch(scale=0.75)), replayed(ANY_CONFIG, model, scale=0.75)
    moved = 0
    for detections, candidates in zip(found, calls, strict=True):
        inputs = [torch.from_numpy(column) for column in candidates[:3]]
        boxes, scores, keep = cluster_nms(*inputs, **NMS, max_num=report(adapted_config(name)).cap)
        torch.testing.assert_close(detections.bboxes, boxes * torch.tensor(candidates.scale).repeat(2))
        assert torch.equal(detections.scores, scores)
        assert np.array_equal(detections.labels, candidates.labels[keep.numpy()])
        moved += int((torch.cdist(boxes, inputs[0], p=1).amin(1) > 0.01).sum())
    assert moved > 0, "no output differs from every candidate, so lost merges would pass unseen"


@pytest.mark.parametrize("name", [name for name in BOTH + NMS_ONLY if name.startswith(NOT_REPLAYED)])
def test_heads_that_go_on_after_the_nms_predict_through_it_and_refuse_replay(name, monkeypatch):
    model, kept, run = adapted(name), [], dispatch.suppress
    monkeypatch.setattr(dispatch, "suppress", lambda *args: kept.append(run(*args)) or kept[-1])
    found = predict(model, batch())[-1]
    assert len(found) > 0
    assert torch.equal(found.scores.sort(descending=True).values, kept[-1].scores[: len(found)])
    with pytest.raises(UserError, match="cannot be replayed"):
        replayed(ANY_CONFIG, model)


@pytest.mark.parametrize("name", [name for name in BOTH + NMS_ONLY if not name.startswith("cornernet")])  # it has none
def test_no_decayed_box_comes_out_below_a_threshold_that_is_set_on_the_built_model(name, monkeypatch):
    cfg = shrink(stock(name, Swap(nms="ours")))
    cfg.model.test_cfg.get("rcnn", cfg.model.test_cfg).nms = dict(type="ClusterNMS", decay="overlap")
    model, runs, run = build(cfg), [], dispatch.suppress
    for key, bias in model.named_parameters():
        if re.search(r"(cls|cls_out|obj|_pred|cls_score|prob_module)[.\d]*bias$", key) and "rpn" not in key:
            is_softmax = name.startswith(("ssd", "pisa/ssd", "yolact")) or "roi_head" in key
            bias.data[:: CLASSES + 1 if is_softmax else 1] = 5.0  # sure of a class, so that its boxes pass
    for layer in model.bbox_head.cls_convs if "ssd" in name else ():
        layer[-1].bias.data[:: CLASSES + 1] = 5.0
    if name.startswith("yolof"):
        model.bbox_head.object_pred.bias.data.fill_(8.0)

    def with_duplicates(boxes, scores, labels, options):
        """An untrained head's boxes may hardly overlap, so they become a row of one class in which neighbours do."""
        boxes[:] = torch.tensor([0, 0, 20, 20]) + torch.rand(len(boxes), 1) * torch.tensor([30, 0, 30, 0])
        runs.append(((options, boxes.clone(), scores, labels * 0), run(boxes, scores, labels * 0, options)))
        return runs[-1][1]

    monkeypatch.setattr(dispatch, "suppress", with_duplicates)
    for threshold in (0.05, 0.3, 0.7):
        (getattr(model, "roi_head", None) or model.bbox_head).test_cfg.score_thr = threshold
        runs.clear()
        predict(model, batch())
        (options, boxes, scores, labels), (_, final, keep) = runs[0]
        assert (final[final < scores[keep]] > threshold).all()
        unbounded = cluster_nms(boxes, scores, labels, **changed_options(options), min_score=0.0)
        assert len(unbounded.keep) > len(keep), "nothing decays that far, so a leak would pass unseen"


@pytest.mark.parametrize("field", ["bboxes", "scores", "labels"])
def test_a_head_of_the_users_that_changes_the_detections_refuses_replay(field):
    model = adapted("atss/atss_r50_fpn_1x_coco")
    after_the_nms(model, lambda found: setattr(found, field, found[field] + 2))
    with pytest.raises(UserError, match="cannot be replayed"):
        replayed(ANY_CONFIG, model)


def test_a_head_that_clips_after_the_nms_is_replayed_so():
    model = adapted("atss/atss_r50_fpn_1x_coco")
    model.bbox_head.bbox_coder.clip_border = False
    assert not any(each.clip for each in replayed(ANY_CONFIG, model))
    after_the_nms(model, lambda found: found.bboxes.clamp_(0, SIZE))
    assert all(each.clip for each in replayed(ANY_CONFIG, model))


def after_the_nms(model, change):
    stock_steps = model.bbox_head._bbox_post_process

    def steps(*arguments, **keywords):
        change(found := stock_steps(*arguments, **keywords))
        return found

    model.bbox_head._bbox_post_process = steps
