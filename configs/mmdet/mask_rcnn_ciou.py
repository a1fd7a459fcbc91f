# Mask R-CNN R50-FPN on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
model = dict(
    roi_head=dict(
        bbox_head=dict(reg_decoded_bbox=True, loss_bbox=dict(type="CompleteIoULoss", loss_weight=12.0)),
    ),
    test_cfg=dict(
        rcnn=dict(
            nms=dict(_delete_=True, type="ClusterNMS", decay="distance", merge_threshold=0.8),
            stock_nms=_base_.model.test_cfg.rcnn.nms,
        )
    ),
)
