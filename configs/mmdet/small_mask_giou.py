# The small Mask R-CNN with the GIoU loss: the baseline
_base_ = "./small_mask_ciou.py"
model = dict(roi_head=dict(bbox_head=dict(loss_bbox=dict(type="GIoULoss"))))
