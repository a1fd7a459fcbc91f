# A small FCOS that trains from scratch on a CPU in about a minute, with the CIoU loss
_base_ = "./_small.py"

nms = dict(type="ClusterNMS", criterion="ciou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5)
model = dict(
    type="FCOS",
    data_preprocessor=_base_.preprocessor,
    backbone=_base_.backbone,
    neck=_base_.neck,
    bbox_head=dict(
        type="FCOSHead",
        num_classes=80,
        in_channels=24,
        feat_channels=24,
        stacked_convs=1,
        strides=[4, 8, 16],
        regress_ranges=((-1, 16), (16, 40), (40, 1e8)),
        center_sampling=True,
        norm_on_bbox=True,
        centerness_on_reg=True,
        norm_cfg=dict(type="GN", num_groups=4),
        loss_bbox=dict(type="CompleteIoULoss", loss_weight=2.0),
        # Boxes start two strides wide, not empty, where the ReLU of the distances would pass no gradient.
        init_cfg=dict(
            type="Normal",
            layer="Conv2d",
            std=0.01,
            override=[
                dict(type="Normal", name="conv_cls", std=0.01, bias_prob=0.01),
                dict(type="Normal", name="conv_reg", std=0.01, bias=1.0),
            ],
        ),
    ),
    test_cfg=dict(
        nms_pre=1000,
        score_thr=0.05,
        nms=nms,
        stock_nms=dict(type="nms", iou_threshold=0.6),
        max_per_img=100,
    ),
)
