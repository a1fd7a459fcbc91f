"""The MMDetection adapter. Importing it registers the classes and lets configs name `ClusterNMS`.

A config asks for it with `custom_imports = dict(imports=["ciou_plugin.mmdet"])`.
"""

from ciou_plugin.mmdet.dispatch import install, uninstall
from ciou_plugin.mmdet.heads import CompleteIoUHead, CompleteIoUSSDHead, CompleteIoUYOLACTHead, CompleteIoUYOLOV3Head
from ciou_plugin.mmdet.loss import CompleteIoUCost, CompleteIoULoss
from ciou_plugin.mmdet.nms import ClusterNMS

__all__ = [
    "ClusterNMS",
    "CompleteIoUCost",
    "CompleteIoUHead",
    "CompleteIoULoss",
    "CompleteIoUSSDHead",
    "CompleteIoUYOLACTHead",
    "CompleteIoUYOLOV3Head",
    "install",
    "uninstall",
]

install()
