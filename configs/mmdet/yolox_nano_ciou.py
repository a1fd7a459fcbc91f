# YOLOX-nano on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::yolox/yolox_nano_8xb8-300e_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
nms = dict(type="ClusterNMS", criterion="ciou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5)
model = dict(
    bbox_head=dict(loss_bbox=dict(_delete_=True, type="CompleteIoULoss", reduction="sum", loss_weight=5.0)),
    test_cfg=dict(nms=dict(nms, _delete_=True), stock_nms=_base_.model.test_cfg.nms),
)
tta_model = dict(
    tta_cfg=dict(
        nms=dict(nms, decay=None, iou_threshold=_base_.tta_model.tta_cfg.nms.iou_threshold),
        stock_nms=_base_.tta_model.tta_cfg.nms,
    )
)
