# A small FCOS that trains from scratch on a CPU in about a minute, with the CIoU loss
_base_ = ["mmdet::_base_/datasets/coco_detection.py", "mmdet::_base_/default_runtime.py"]
custom_imports = dict(imports=["ciou_plugin.mmdet"])

model = dict(
    type="FCOS",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[128] * 3, std=[64] * 3, pad_size_divisor=16),
    backbone=dict(
        type="ResNet",
        depth=18,
        stem_channels=16,
        base_channels=16,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        norm_eval=False,
    ),
    neck=dict(type="FPN", in_channels=[32, 64], out_channels=32, num_outs=2),
    bbox_head=dict(
        type="FCOSHead",
        num_classes=80,
        in_channels=32,
        feat_channels=32,
        stacked_convs=1,
        strides=[8, 16],
        regress_ranges=((-1, 48), (48, 1e8)),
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
        nms=dict(type="ClusterNMS", decay="distance", merge_threshold=0.8),
        max_per_img=100,
    ),
)

resize = dict(type="Resize", scale=(256, 256), keep_ratio=True)
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    resize,
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [dict(type="LoadImageFromFile"), resize, dict(type="PackDetInputs")]
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(type="InfiniteSampler"),
    batch_sampler=None,
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(batch_size=8, num_workers=0, persistent_workers=False, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

# Counted in iterations, so the time does not depend on the size of the data. The cosine follows max_iters.
train_cfg = dict(type="IterBasedTrainLoop", max_iters=500, val_interval=100)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
optim_wrapper = dict(
    type="OptimWrapper", optimizer=dict(type="AdamW", lr=0.006, weight_decay=0.05), clip_grad=dict(max_norm=10)
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", eta_min_ratio=0.01, by_epoch=False),
]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=100, max_keep_ckpts=1))
log_processor = dict(by_epoch=False)
