# YOLOv3 Darknet-53 at 608 px on COCO, with the GIoU loss and Cluster-NMS.
_base_ = "yolov3_ciou.py"
model = dict(bbox_head=dict(loss_bbox=dict(type="GIoULoss")))
