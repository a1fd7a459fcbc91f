"""The MMDetection adapter. Importing it registers the classes and lets configs name `ClusterNMS`.

    custom_imports = dict(imports=["ciou_plugin.mmdet"])
"""

from ciou_plugin.mmdet.dispatch import install, uninstall
from ciou_plugin.mmdet.loss import CompleteIoULoss
from ciou_plugin.mmdet.nms import ClusterNMS

__all__ = ["ClusterNMS", "CompleteIoULoss", "install", "uninstall"]

install()
