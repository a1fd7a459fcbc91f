# Cascade Mask R-CNN R50-FPN on COCO, with the GIoU loss and Cluster-NMS.
_base_ = "cascade_mask_rcnn_ciou.py"
for stage in range(3):
    _base_.model.roi_head.bbox_head[stage].loss_bbox.type = "GIoULoss"
del stage
