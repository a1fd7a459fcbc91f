# Faster R-CNN R50-FPN 1x on COCO, with GIoU
_BASE_: faster_rcnn_ciou.yaml
MODEL:
  RPN: {BBOX_REG_LOSS_TYPE: giou}
  ROI_BOX_HEAD: {BBOX_REG_LOSS_TYPE: giou}
