"""Our clean COCO files as Detectron2's training records, and its catalog as our sources."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.structures import PolygonMasks

from ciou_plugin.data.masks import to_rle
from ciou_plugin.data.records import Source

Record = dict[str, Any]
Mapper = Callable[[Record], Any]


def _in_catalog(names: str | Sequence[str]) -> list[Any]:
    return [MetadataCatalog.get(name) for name in ([names] if isinstance(names, str) else names)]


def catalog_sources(names: str | Sequence[str]) -> tuple[Source, ...]:
    """Where a config's own data lie, if they are all COCO files."""
    sets = _in_catalog(names)
    if not all(about.get("evaluator_type") == "coco" and about.get("json_file") for about in sets):
        return ()
    return tuple(Source(Path(about.json_file), Path(about.image_root)) for about in sets)


def catalog_classes(names: str | Sequence[str]) -> tuple[str, ...] | None:
    classes = names and _in_catalog(names)[0].get("thing_classes")
    return tuple(classes) if classes else None


def read_records(path: Path, filter_empty: bool) -> list[Record]:
    records = load_coco_json(str(path), image_root="")
    for record in records:
        for annotation in record["annotations"]:
            annotation["category_id"] -= 1
    return [record for record in records if not filter_empty or _has_objects(record)]


def _has_objects(record: Record) -> bool:
    return any(not each["iscrowd"] for each in record["annotations"])


def _map_either(for_objects: Mapper, for_none: Mapper, record: Record) -> Any:
    return (for_objects if _has_objects(record) else for_none)(record)


def training_mapper(mapper: Any, records: list[Record], polygons: bool) -> Mapper:
    """The config's mapper, made to work on these records. `polygons` says that none has a run-length mask."""
    if getattr(mapper, "use_instance_mask", False) and not (polygons and _polygons_work()):
        mapper.instance_mask_format = "bitmask"  # its default takes no run-length encoding
        for record in records:
            for each in record["annotations"]:
                if "segmentation" in each:
                    each["segmentation"] = to_rle(each["segmentation"], record["width"], record["height"])
    if not getattr(mapper, "recompute_boxes", False):
        return mapper
    # After a crop it takes the boxes from the masks, and fails on an image that has none.
    for_none = copy.copy(mapper)
    for_none.recompute_boxes = False
    return partial(_map_either, mapper, for_none)


def _polygons_work() -> bool:
    """Detectron2 0.6 rasterises them with `np.bool`, which NumPy 1.24 to 1.26 lack."""
    try:
        PolygonMasks([]).nonempty()
    except AttributeError:
        return False
    return True
