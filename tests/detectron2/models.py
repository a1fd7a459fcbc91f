"""Detectron2's own detectors, shrunken by options, and inputs for them."""

import torch
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints
from detectron2.utils.events import EventStorage

from ciou_plugin.detectron2.engine.predict import build_model
from ciou_plugin.hosts.swap import Swap
from tests.configs import changed

YAML = (
    "MODEL.WEIGHTS=",
    "MODEL.PIXEL_STD=[58.0, 58.0, 58.0]",
    "MODEL.RESNETS.STEM_OUT_CHANNELS=4",
    "MODEL.RESNETS.RES2_OUT_CHANNELS=4",
    "MODEL.RESNETS.WIDTH_PER_GROUP=2",
    "MODEL.FPN.OUT_CHANNELS=8",
    "MODEL.RPN.POST_NMS_TOPK_TRAIN=40",
    "MODEL.RPN.POST_NMS_TOPK_TEST=40",
    "MODEL.RPN.NMS_THRESH=0.95",
    "MODEL.ROI_BOX_HEAD.FC_DIM=16",
    "MODEL.ROI_MASK_HEAD.CONV_DIM=4",
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS=(4,)",
    "MODEL.RETINANET.NUM_CONVS=1",
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST=150",
    "TEST.DETECTIONS_PER_IMAGE=20",
    "INPUT.MIN_SIZE_TRAIN=(64,)",
    "INPUT.MIN_SIZE_TEST=80",
    "DATALOADER.NUM_WORKERS=0",
    "SOLVER.IMS_PER_BATCH=2",
    "SOLVER.MAX_ITER=2",
)
SMALL_BODY = ("MODEL.BACKBONE.NAME=build_small_resnet_fpn_backbone",)  # has no P6, so the RPN gets four levels
FOUR_LEVELS = ("MODEL.RPN.IN_FEATURES=[p2,p3,p4,p5]", "MODEL.ANCHOR_GENERATOR.SIZES=[[32],[64],[128],[256]]")
RCNN = YAML + SMALL_BODY + FOUR_LEVELS
STAGE = "[{_target_:detectron2.modeling.backbone.resnet.BasicBlock,in_channels:%d,out_channels:%d,stride:%d}]"
STAGES = ",".join(STAGE % sizes for sizes in [(4, 4, 1), (4, 5, 2), (5, 6, 2), (6, 7, 2)])
FCOS = (
    "train.init_checkpoint=",
    "model.pixel_std=[58.0,58.0,58.0]",
    "model.backbone.bottom_up.stem.out_channels=4",
    f"model.backbone.bottom_up.stages=[{STAGES}]",
    "model.backbone.out_channels=32",
    "model.backbone.top_block.in_channels=32",
    f"model.head.input_shape=[{','.join(['{_target_:detectron2.layers.ShapeSpec,channels:32}'] * 5)}]",
    "model.head.conv_dims=[32]",
    "model.head.norm=",  # the top level is one cell, which leaves nothing to normalise
    "model.test_score_thresh=0.01",
    "model.test_topk_candidates=150",
    "dataloader.train.mapper.augmentations.0.short_edge_length=[64]",
    "dataloader.test.mapper.augmentations.0.short_edge_length=80",
    "dataloader.train.total_batch_size=2",
    "dataloader.train.num_workers=0",
    "train.max_iter=2",
)
STOCK = {
    "faster_rcnn": ("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", RCNN),
    "faster_rcnn_c4": ("COCO-Detection/faster_rcnn_R_50_C4_1x.yaml", YAML),
    "mask_rcnn": ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", RCNN),
    "keypoint_rcnn": ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml", (*RCNN, "MODEL.RPN.POST_NMS_TOPK_TRAIN=10")),
    "cascade_rcnn": ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", RCNN),
    "retinanet": ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", (*YAML, "MODEL.RETINANET.SCORE_THRESH_TEST=0.001")),
    "fcos": ("COCO-Detection/fcos_R_50_FPN_1x.py", FCOS),
}
NOTHING = Swap()


def config(name, swap=NOTHING, *options):
    source, shrinking = STOCK[name]
    return changed(f"detectron2::{source}", shrinking + options, swap)


def model(name, swap=NOTHING, *options):
    """One seed for all. FCOS's boxes start empty, so they get a size."""
    torch.manual_seed(0)
    built = build_model(config(name, swap, *options).copy(), "abc", "cpu")
    if name == "fcos":
        torch.nn.init.constant_(built.head.bbox_pred.bias, 6.0)
    return built


def model_with_rpn(name, loss):
    """The RPN follows the head where both have one IoU loss."""
    both = (f"MODEL.{part}.BBOX_REG_LOSS_TYPE=diou" for part in ("RPN", "ROI_BOX_HEAD"))
    weights = ("MODEL.RPN.BBOX_REG_LOSS_WEIGHT=2", "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT=10")
    return model(name, Swap(loss), *((*both, *weights) if "rcnn" in name else ()))


def batch(boxes=((4.0, 6.0, 40.0, 36.0), (24.0, 20.0, 60.0, 58.0))):
    corners = torch.tensor(boxes).reshape(-1, 4)
    truth = Instances(
        (64, 64),
        gt_boxes=Boxes(corners),
        gt_classes=torch.arange(len(boxes)),
        gt_masks=BitMasks(torch.ones(len(boxes), 64, 64)),
        gt_keypoints=Keypoints(torch.full((len(boxes), 17, 3), 30.0)),
    )
    pixels = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(1)) * 255
    return [{"image": image, "instances": truth} for image in pixels]


def losses(built, inputs=None):
    torch.manual_seed(0)
    with EventStorage():
        return built.train()(inputs or batch())


def detections(built):
    with torch.no_grad():
        return built.eval()(batch()[:1])[0]["instances"]
