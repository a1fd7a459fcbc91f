# FCOS R50-FPN on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
nms = dict(type="ClusterNMS", criterion="ciou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5)
model = dict(
    bbox_head=dict(loss_bbox=dict(type="CompleteIoULoss")),
    test_cfg=dict(nms=dict(nms, _delete_=True), stock_nms=_base_.model.test_cfg.nms),
)
