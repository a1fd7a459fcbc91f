# A small RetinaNet that trains from scratch on a CPU in a minute or two, with GIoU
_BASE_: small_ciou.yaml
MODEL:
  RETINANET: {BBOX_REG_LOSS_TYPE: giou}
