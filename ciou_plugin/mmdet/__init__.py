"""The MMDetection adapter. Importing it registers the classes and lets configs name `ClusterNMS`.

A config asks for it with `custom_imports = dict(imports=["ciou_plugin.mmdet"])`.
"""

from mmdet.registry import MODELS, TASK_UTILS

from ciou_plugin.mmdet.dispatch import install, uninstall
from ciou_plugin.mmdet.heads import CompleteIoUHead, CompleteIoUSSDHead, CompleteIoUYOLACTHead, CompleteIoUYOLOV3Head
from ciou_plugin.mmdet.loss import CompleteIoUCost, CompleteIoULoss, CompleteIoUOverlaps2D
from ciou_plugin.mmdet.nms import ClusterNMS

__all__ = [
    "ClusterNMS",
    "CompleteIoUCost",
    "CompleteIoUHead",
    "CompleteIoULoss",
    "CompleteIoUOverlaps2D",
    "CompleteIoUSSDHead",
    "CompleteIoUYOLACTHead",
    "CompleteIoUYOLOV3Head",
    "install",
    "uninstall",
]

# A toolbox with a scope of its own, such as MMYOLO, looks a name up there and in MMEngine's registries only.
for _registry in (MODELS, TASK_UTILS):
    for _name in filter(_registry.module_dict.__contains__, __all__):
        _registry.root.register_module(_name, module=_registry.module_dict[_name])
install()
