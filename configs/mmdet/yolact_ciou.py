# YOLACT R50-FPN on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::yolact/yolact_r50_1xb8-55e_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
nms = dict(type="ClusterNMS", criterion="ciou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5)
model = dict(
    bbox_head=dict(
        type="CompleteIoUYOLACTHead",
        reg_decoded_bbox=True,
        loss_bbox=dict(_delete_=True, type="CompleteIoULoss", loss_weight=5.0),
    ),
    test_cfg=dict(nms=nms, stock_nms=None),
)
