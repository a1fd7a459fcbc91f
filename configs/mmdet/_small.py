# What the small detectors share: a narrow ResNet-18 of three stages, small images and a short schedule
_base_ = ["mmdet::_base_/datasets/coco_detection.py", "mmdet::_base_/default_runtime.py"]
custom_imports = dict(imports=["ciou_plugin.mmdet"])

preprocessor = dict(type="DetDataPreprocessor", mean=[128] * 3, std=[64] * 3, pad_size_divisor=16)
backbone = dict(
    type="ResNet",
    depth=18,
    stem_channels=16,
    base_channels=16,
    num_stages=3,
    strides=(1, 2, 2),
    dilations=(1, 1, 1),
    out_indices=(0, 1, 2),
    frozen_stages=-1,
    norm_eval=False,
    init_cfg=None,
)
neck = dict(type="FPN", in_channels=[16, 32, 64], out_channels=24, num_outs=3)

resize = dict(type="Resize", scale=(192, 192), keep_ratio=True)
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    resize,
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [dict(type="LoadImageFromFile"), resize, dict(type="PackDetInputs")]
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(type="InfiniteSampler"),
    batch_sampler=None,
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(batch_size=8, num_workers=0, persistent_workers=False, dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

# Counted in iterations, so the time does not depend on the size of the data. The cosine follows max_iters.
train_cfg = dict(type="IterBasedTrainLoop", max_iters=600, val_interval=150)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
optim_wrapper = dict(
    type="OptimWrapper", optimizer=dict(type="AdamW", lr=0.004, weight_decay=0.05), clip_grad=dict(max_norm=10)
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", eta_min_ratio=0.01, by_epoch=False),
]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=150, max_keep_ckpts=1))
log_processor = dict(by_epoch=False)
