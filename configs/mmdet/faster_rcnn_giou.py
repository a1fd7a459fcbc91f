# Faster R-CNN R50-FPN on COCO, with the GIoU loss and Cluster-NMS.
_base_ = "faster_rcnn_ciou.py"
model = dict(roi_head=dict(bbox_head=dict(loss_bbox=dict(type="GIoULoss"))))
