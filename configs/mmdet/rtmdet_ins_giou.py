# RTMDet-Ins-s on COCO, with the GIoU loss and Cluster-NMS.
_base_ = "rtmdet_ins_ciou.py"
model = dict(bbox_head=dict(loss_bbox=dict(type="GIoULoss")))
