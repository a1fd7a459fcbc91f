# A small Mask R-CNN that trains from scratch on a CPU in about two minutes, with the CIoU loss
_base_ = ["mmdet::_base_/models/mask-rcnn_r50_fpn.py", "./_small.py"]

strides = [4, 8, 16]
extractor = dict(out_channels=24, featmap_strides=strides, finest_scale=32, roi_layer=dict(sampling_ratio=1))
proposals = dict(nms_pre=400, max_per_img=200)
nms = dict(type="ClusterNMS", criterion="ciou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5)
model = dict(
    data_preprocessor=_base_.preprocessor,
    backbone=_base_.backbone,
    neck=_base_.neck,
    rpn_head=dict(in_channels=24, feat_channels=24, anchor_generator=dict(scales=[3], strides=strides)),
    roi_head=dict(
        bbox_roi_extractor=extractor,
        mask_roi_extractor=extractor,
        bbox_head=dict(
            in_channels=24,
            fc_out_channels=128,
            reg_decoded_bbox=True,
            loss_bbox=dict(type="CompleteIoULoss", loss_weight=10.0),
        ),
        mask_head=dict(num_convs=2, in_channels=24, conv_out_channels=16),
    ),
    train_cfg=dict(rpn_proposal=proposals, rcnn=dict(sampler=dict(num=96, pos_fraction=0.33))),
    test_cfg=dict(
        rpn=proposals,
        rcnn=dict(nms=dict(nms, _delete_=True), stock_nms=_base_.model.test_cfg.rcnn.nms),
    ),
)

resize = dict(type="Resize", scale=(256, 256), keep_ratio=True)
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_mask=True),
    resize,
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [dict(type="LoadImageFromFile"), resize, dict(type="PackDetInputs")]
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
val_evaluator = test_evaluator = dict(metric=["bbox", "segm"])
train_cfg = dict(max_iters=400, val_interval=100)
optim_wrapper = dict(optimizer=dict(lr=0.002))
