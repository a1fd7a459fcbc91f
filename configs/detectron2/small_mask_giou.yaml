# A small Mask R-CNN that trains from scratch on a CPU in a minute or two, with GIoU
_BASE_: small_mask_ciou.yaml
MODEL:
  RPN: {BBOX_REG_LOSS_TYPE: giou}
  ROI_BOX_HEAD: {BBOX_REG_LOSS_TYPE: giou}
