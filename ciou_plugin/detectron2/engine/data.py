"""Our clean COCO files as Detectron2's training records, and its catalog as our sources."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.structures import PolygonMasks
from pycocotools import mask as mask_codec

from ciou_plugin.data.records import Source

Record = dict[str, Any]


def catalog_source(names: Sequence[str]) -> Source | None:
    """Where a config's own data lie, if they are one COCO file."""
    about = MetadataCatalog.get(names[0]) if len(names) == 1 else None
    if about is None or about.get("evaluator_type") != "coco" or not about.get("json_file"):
        return None
    return Source(Path(about.json_file), Path(about.image_root))


def catalog_classes(names: Sequence[str]) -> tuple[str, ...] | None:
    return tuple(MetadataCatalog.get(names[0]).get("thing_classes", ())) or None if names else None


def read_records(path: Path, filter_empty: bool) -> list[Record]:
    records = load_coco_json(str(path), image_root="")
    for record in records:
        for annotation in record["annotations"]:
            annotation["category_id"] -= 1
    return [each for each in records if not filter_empty or any(not one["iscrowd"] for one in each["annotations"])]


def choose_mask_format(mapper: Any, records: list[Record]) -> None:
    """Have the mapper use bit masks where polygons cannot serve: its default format takes no run-length encoding."""
    if not getattr(mapper, "use_instance_mask", False):
        return
    objects = [(record, each) for record in records for each in record["annotations"]]
    objects = [(record, each) for record, each in objects if "segmentation" in each and not each["iscrowd"]]
    if _polygons_work() and not any(isinstance(each["segmentation"], dict) for _, each in objects):
        return
    mapper.instance_mask_format = "bitmask"
    for record, each in objects:
        if isinstance(each["segmentation"], list):
            parts = mask_codec.frPyObjects(each["segmentation"], record["height"], record["width"])
            each["segmentation"] = mask_codec.merge(parts)


def _polygons_work() -> bool:
    """Detectron2 0.6 rasterises them with `np.bool`, which NumPy 1.24 to 1.26 lack."""
    try:
        PolygonMasks([]).nonempty()
    except AttributeError:
        return False
    return True
