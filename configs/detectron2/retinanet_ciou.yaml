# RetinaNet R50-FPN 1x on COCO, with CIoU
_BASE_: detectron2::COCO-Detection/retinanet_R_50_FPN_1x.yaml
MODEL:
  META_ARCHITECTURE: CIoURetinaNet
  RETINANET: {BBOX_REG_LOSS_TYPE: ciou, BBOX_REG_LOSS_WEIGHT: 1.0}
  CIOU:
    NMS: {DECAY: distance, MERGE_THRESHOLD: 0.8}
