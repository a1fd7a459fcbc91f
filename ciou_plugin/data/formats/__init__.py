"""The formats of annotations. Each has a module, which provides:

- `find_splits(folder)`: the annotations in a folder by split, each as one path that `read` takes.
- `read(source, cache, faults)`: one split as `coco.Labels`. It reports only faults of its own syntax.
- `IF_EMPTY`: what to do about a split with no objects.
"""

from pathlib import Path
from types import ModuleType

from ciou_plugin.data.formats import coco, voc, yolo

FORMATS = (coco, yolo, voc)  # a folder that holds several is read as the first


def format_of(path: Path) -> ModuleType:
    return voc if voc.owns(path) else yolo if yolo.owns(path) else coco
