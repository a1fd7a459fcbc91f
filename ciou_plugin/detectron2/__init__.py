"""The Complete-IoU loss and NMS for Detectron2. Importing this registers the components, and alters nothing."""

from ciou_plugin.detectron2 import backbone  # noqa: F401  (registers the small recipes' backbone)
from ciou_plugin.detectron2.config.paths import load_lazy_config
from ciou_plugin.detectron2.config.yacs import add_ciou_config
from ciou_plugin.detectron2.dense import CIoUFCOS, CIoURetinaNet, CIoURPN
from ciou_plugin.detectron2.nms import ClusterNMS
from ciou_plugin.detectron2.roi_heads import (
    CIoUCascadeROIHeads,
    CIoUOutputLayers,
    CIoURes5ROIHeads,
    CIoUStandardROIHeads,
)

__all__ = [
    "CIoUCascadeROIHeads",
    "CIoUFCOS",
    "CIoUOutputLayers",
    "CIoURPN",
    "CIoURes5ROIHeads",
    "CIoURetinaNet",
    "CIoUStandardROIHeads",
    "ClusterNMS",
    "add_ciou_config",
    "load_lazy_config",
]
