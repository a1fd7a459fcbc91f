# RetinaNet R50-FPN 1x on COCO, with GIoU
_BASE_: retinanet_ciou.yaml
MODEL:
  RETINANET: {BBOX_REG_LOSS_TYPE: giou}
