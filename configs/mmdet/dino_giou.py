# DINO R50 on COCO, with the GIoU loss and matching cost.
_base_ = "dino_ciou.py"
model = dict(bbox_head=dict(loss_iou=dict(type="GIoULoss")))
_base_.model.train_cfg.assigner.match_costs[2] = dict(type="IoUCost", iou_mode="giou", weight=2.0)
