"""The Complete-IoU loss and NMS for Detectron2. Importing this registers the components, and alters nothing."""

from importlib import import_module

import lazy_loader

_NAMES = {
    "config.reading": ["load_lazy_config"],
    "config.yacs": ["add_ciou_config"],
    "dense": ["CIoUFCOS", "CIoURPN", "CIoURetinaNet"],
    "nms": ["ClusterNMS"],
    "roi_heads": ["CIoUCascadeROIHeads", "CIoUOutputLayers", "CIoURes5ROIHeads", "CIoUStandardROIHeads"],
}
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs=_NAMES)

# Detectron2 comes first: it runs the user's DETECTRON2_ENV_MODULE, which may ask for the names above.
for _module in ("detectron2", ".backbone", ".dense", ".roi_heads"):
    import_module(_module, __name__)
