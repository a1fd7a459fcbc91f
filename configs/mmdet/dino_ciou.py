# DINO R50 on COCO, with the CIoU loss and matching cost.
_base_ = "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
model = dict(bbox_head=dict(loss_iou=dict(type="CompleteIoULoss")))
_base_.model.train_cfg.assigner.match_costs[2] = dict(type="CompleteIoUCost", weight=2.0)
