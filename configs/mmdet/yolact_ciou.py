# YOLACT R50-FPN on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::yolact/yolact_r50_1xb8-55e_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
model = dict(
    bbox_head=dict(
        type="CompleteIoUYOLACTHead",
        reg_decoded_bbox=True,
        loss_bbox=dict(_delete_=True, type="CompleteIoULoss", loss_weight=5.0),
    ),
    test_cfg=dict(nms=dict(type="ClusterNMS", decay="distance", merge_threshold=0.8), stock_nms=None),
)
