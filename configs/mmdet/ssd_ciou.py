# SSD300 VGG-16 on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::ssd/ssd300_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
nms = dict(type="ClusterNMS", criterion="ciou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5)
model = dict(
    bbox_head=dict(
        type="CompleteIoUSSDHead", reg_decoded_bbox=True, loss_bbox=dict(type="CompleteIoULoss", loss_weight=5.0)
    ),
    test_cfg=dict(nms=dict(nms, _delete_=True), stock_nms=_base_.model.test_cfg.nms),
)
