# YOLOv3 Darknet-53 at 608 px on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::yolo/yolov3_d53_8xb8-ms-608-273e_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
nms = dict(type="ClusterNMS", criterion="ciou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5)
model = dict(
    bbox_head=dict(
        type="CompleteIoUYOLOV3Head",
        loss_bbox=dict(type="CompleteIoULoss", reduction="sum", loss_weight=5.0),
        loss_xy=None,
        loss_wh=None,
    ),
    test_cfg=dict(nms=dict(nms, _delete_=True), stock_nms=_base_.model.test_cfg.nms),
)
