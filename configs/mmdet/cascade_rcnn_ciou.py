# Cascade R-CNN R50-FPN on COCO, with the CIoU loss and Cluster-NMS.
_base_ = "mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["ciou_plugin.mmdet"])
nms = dict(type="ClusterNMS", criterion="ciou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5)
model = dict(test_cfg=dict(rcnn=dict(nms=dict(nms, _delete_=True), stock_nms=_base_.model.test_cfg.rcnn.nms)))
for stage in range(3):
    _base_.model.roi_head.bbox_head[stage].reg_decoded_bbox = True
    _base_.model.roi_head.bbox_head[stage].loss_bbox = dict(type="CompleteIoULoss", loss_weight=12.0)
del stage
