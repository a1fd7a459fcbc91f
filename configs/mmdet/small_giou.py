# The small FCOS with the GIoU loss: the baseline
_base_ = "./small_ciou.py"
model = dict(bbox_head=dict(loss_bbox=dict(type="GIoULoss")))
