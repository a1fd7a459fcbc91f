# SSD300 VGG-16 on COCO, with the GIoU loss and Cluster-NMS.
_base_ = "ssd_ciou.py"
model = dict(bbox_head=dict(loss_bbox=dict(type="GIoULoss")))
