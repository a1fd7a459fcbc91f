"""SSD, YOLOv3 and YOLACT, and the masks of every instance segmenter."""

import numpy as np
import pytest
import torch
from mmdet.evaluation import eval_map
from mmdet.models.dense_heads import SSDHead, YOLACTHead, YOLOV3Head
from mmdet.registry import MODELS

from ciou_plugin import cluster_nms
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.mmdet import CompleteIoULoss
from ciou_plugin.mmdet.config.swap import apply_swap
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions
from tests.mmdet.shrunken import CLASSES, batch, build, losses, predict, recording, shrink, stock

SSD, YOLO, YOLACT = "ssd/ssd300_coco", "yolo/yolov3_d53_8xb8-320-273e_coco", "yolact/yolact_r50_1xb8-55e_coco"
MASK_RCNN, CASCADE = "mask_rcnn/mask-rcnn_r50_fpn_1x_coco", "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco"
RTMDET_INS = "rtmdet/rtmdet-ins_tiny_8xb32-300e_coco"
SWAP = Swap("ciou", nms=RECIPE_NMS)


def terms(cfg, **data):
    model = build(cfg)
    return {name: value.item() for name, value in model.parse_losses(losses(model, batch(**data)))[1].items()}


@pytest.mark.parametrize("name", [SSD, YOLO, YOLACT])
def test_stock_checkpoints_load_and_other_losses_stay_the_same(name):
    before, after = shrink(stock(name)), shrink(stock(name, SWAP))
    build(after).load_state_dict(build(before).state_dict(), strict=True)
    before, after = terms(before), terms(after)
    others = after.keys() - {"loss", "loss_bbox"}
    assert others == before.keys() - {"loss", "loss_bbox", "loss_xy", "loss_wh"}
    assert all(after[name] == before[name] for name in others)


@pytest.mark.parametrize("name", [SSD, YOLO, YOLACT])
def test_the_loss_is_given_the_real_boxes_as_targets(name):
    model, seen = build(shrink(stock(name, SWAP))), []
    model.bbox_head.loss_bbox.register_forward_pre_hook(lambda _, args: seen.append(args[1][args[1].any(1)]))
    losses(model, batch())
    truth = torch.cat([sample.gt_instances.bboxes for sample in batch()["data_samples"]])
    assert torch.cdist(torch.cat(seen), truth, p=1).amin(1).max() < 0.01


@pytest.mark.parametrize("name", [SSD, YOLO])
@pytest.mark.parametrize("loss", ["ciou", "giou"])
def test_images_with_no_objects_have_no_box_loss(name, loss):
    assert terms(shrink(stock(name, Swap(loss))), objects=0)["loss_bbox"] == 0


@pytest.mark.parametrize("settings", [{}, dict(loss_bbox=dict(type="SmoothL1Loss"), reg_decoded_bbox=False)])
def test_ssd_with_smooth_l1_equals_the_stock_head(settings):
    cfg = shrink(stock(SSD))
    cfg.model.bbox_head.update(type="CompleteIoUSSDHead", **settings)
    assert terms(cfg) == pytest.approx(terms(shrink(stock(SSD))))


def test_ssd_predicts_after_a_swap_of_the_nms_alone():
    assert len(predict(build(shrink(stock(SSD, Swap(nms=RECIPE_NMS)))), batch())[0]) > 0


def test_yolo_adds_the_encoded_losses_that_it_is_given():
    cfg, plain = shrink(stock(YOLO, SWAP)), shrink(stock(YOLO))
    cfg.model.bbox_head.loss_wh = plain.model.bbox_head.loss_wh
    assert terms(cfg)["loss_wh"] == terms(plain)["loss_wh"]


def test_a_users_yolo_head_keeps_the_loss_that_it_adds():
    @MODELS.register_module(force=True)
    class YOLOHeadWithExtraLoss(YOLOV3Head):
        def loss_by_feat(self, *arguments):
            return super().loss_by_feat(*arguments) | {"loss_extra": torch.tensor(2.0)}

    cfg = shrink(stock(YOLO, SWAP))
    cfg.model.bbox_head.update(type="CompleteIoUHead", head="YOLOHeadWithExtraLoss")
    found = terms(cfg)
    assert found["loss_extra"] == 2 and found["loss_bbox"] > 0 and "loss_xy" not in found


def test_yolact_runs_fast_nms_again_when_the_stock_nms_is_restored():
    cfg = shrink(stock(YOLACT, SWAP))
    apply_swap(cfg, Swap(nms="stock"))
    ours, theirs = (predict(build(each), batch())[0] for each in (cfg, shrink(stock(YOLACT))))
    assert torch.equal(ours.bboxes, theirs.bboxes) and torch.equal(ours.masks, theirs.masks)


@pytest.mark.parametrize(("name", "base"), [(SSD, SSDHead), (YOLO, YOLOV3Head), (YOLACT, YOLACTHead)])
def test_a_users_subclass_keeps_its_own_code_and_gains_ours(name, base):
    own = MODELS.register_module(module=type(f"Own{base.__name__}", (base,), {}), force=True)
    cfg = shrink(stock(name))
    cfg.model.bbox_head.type = own.__name__
    apply_swap(cfg, SWAP)
    assert apply_swap(cfg, SWAP) == []
    model = build(cfg)
    assert isinstance(model.bbox_head, own) and isinstance(model.bbox_head.loss_bbox, CompleteIoULoss)
    assert terms(cfg) == terms(shrink(stock(name, SWAP)))
    assert torch.equal(predict(model, batch())[0].bboxes, predict(build(shrink(stock(name, SWAP))), batch())[0].bboxes)


@pytest.mark.parametrize("name", [MASK_RCNN, CASCADE, YOLACT, RTMDET_INS])
def test_masks_stay_with_their_boxes_through_decay_and_merging(name):
    def detect(**nms):
        cfg = shrink(stock(name, Swap(nms=NMSOptions(**nms))))
        cfg.model.test_cfg.get("rcnn", cfg.model.test_cfg).update(max_per_img=1000, nms_pre=10)
        cfg.model.test_cfg.get("rpn", {}).update(max_per_img=20)
        model = build(cfg)
        for part in model.modules():
            if hasattr(part, "running_mean"):  # untrained statistics would give every box the same mask
                part.running_mean = part.running_var = None
        for layer in model.bbox_head.rtm_kernel if name == RTMDET_INS else []:
            torch.nn.init.normal_(layer.weight, std=0.3)
        with recording() as calls:
            found = predict(model, batch(scale=0.75))[0]
        return found, cluster_nms(*calls[0][:3], **nms).keep

    everything, order = detect(criterion="iou", iou_threshold=1.0)  # each candidate, with its own mask
    found, keep = detect(decay="distance", merge_threshold=0.4, min_score=0.0)
    own = everything[order.argsort()[keep]]
    moved = (found.bboxes - own.bboxes).abs().amax(1) > 0.01
    assert moved.any() and not moved.all() and not torch.equal(keep, order)
    assert len(own.masks.flatten(1).unique(dim=0)) > 5
    same = ~moved if name != RTMDET_INS else moved | ~moved  # the others cut a mask to its box, which merging moves
    assert (found.masks[same] != own.masks[same]).float().mean() < 1e-5
    if name != RTMDET_INS:
        margin = 16 if name == YOLACT else 2  # it crops prototypes of an eighth of the size, with a cell to spare
        for mask, box in zip(found.masks[moved], found.bboxes[moved], strict=True):
            points = mask.nonzero().flip(1)
            assert ((points >= box[:2] - margin) & (points <= box[2:] + margin)).all()


@pytest.mark.slow
@pytest.mark.guard
@pytest.mark.parametrize(
    "name", [SSD, YOLO, YOLACT, "retinanet/retinanet_r50_fpn_1x_coco", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco"]
)
def test_a_few_images_are_learned_with_ciou(name):
    model = build(shrink(stock(name, SWAP)))

    def ap50():
        found, samples = predict(model, batch(4)), batch(4)["data_samples"]
        rows = [torch.cat([each.bboxes, each.scores[:, None]], 1).numpy() for each in found]
        results = [[r[each.labels.numpy() == c] for c in range(CLASSES)] for r, each in zip(rows, found, strict=True)]
        truth = [dict(bboxes=s.gt_instances.bboxes.numpy(), labels=np.asarray(s.gt_instances.labels)) for s in samples]
        return eval_map(results, truth, iou_thr=0.5, logger="silent", nproc=1)[0]

    before, optimizer = ap50(), torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        optimizer.zero_grad()
        model.parse_losses(losses(model, batch(4)))[0].backward()
        optimizer.step()
    after = ap50()
    print(f"{name}: AP50 {before:.3f} -> {after:.3f}")
    assert before < 0.2 and after > 0.8
