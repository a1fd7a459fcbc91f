"""The Complete-IoU loss and NMS for Detectron2. Importing this registers the components, and alters nothing."""

from importlib import import_module
from typing import Any

# Each public name, and its module.
_MODULES = {
    **dict.fromkeys(("CIoUFCOS", "CIoURPN", "CIoURetinaNet"), "dense"),
    **dict.fromkeys(
        ("CIoUCascadeROIHeads", "CIoUOutputLayers", "CIoURes5ROIHeads", "CIoUStandardROIHeads"), "roi_heads"
    ),
    "ClusterNMS": "nms",
    "add_ciou_config": "config.yacs",
    "load_lazy_config": "config.reading",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


# Detectron2 comes first: it runs the user's DETECTRON2_ENV_MODULE, which may ask for the names above.
for _module in ("detectron2", ".backbone", ".dense", ".roi_heads"):
    import_module(_module, __name__)
