# ATSS R50-FPN on COCO, with the GIoU loss and Cluster-NMS.
_base_ = "atss_ciou.py"
model = dict(bbox_head=dict(loss_bbox=dict(type="GIoULoss")))
