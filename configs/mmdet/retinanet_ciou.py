# RetinaNet R50-FPN on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
nms = dict(type="ClusterNMS", criterion="ciou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5)
model = dict(
    bbox_head=dict(reg_decoded_bbox=True, loss_bbox=dict(type="CompleteIoULoss", loss_weight=2.0)),
    test_cfg=dict(nms=dict(nms, _delete_=True), stock_nms=_base_.model.test_cfg.nms),
)
tta_model = dict(
    tta_cfg=dict(
        nms=dict(nms, decay=None, iou_threshold=_base_.tta_model.tta_cfg.nms.iou_threshold),
        stock_nms=_base_.tta_model.tta_cfg.nms,
    )
)
