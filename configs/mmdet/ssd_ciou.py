# SSD300 VGG-16 on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::ssd/ssd300_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
model = dict(
    bbox_head=dict(
        type="CompleteIoUSSDHead", reg_decoded_bbox=True, loss_bbox=dict(type="CompleteIoULoss", loss_weight=5.0)
    ),
    test_cfg=dict(
        nms=dict(_delete_=True, type="ClusterNMS", decay="distance", merge_threshold=0.8),
        stock_nms=_base_.model.test_cfg.nms,
    ),
)
