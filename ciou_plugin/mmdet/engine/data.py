"""The data side of a config: what it reads, and pointing it at other files and classes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS
from mmengine import Config, ConfigDict

from ciou_plugin.data.records import IouType, Source
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.keys import sections, value_at
from ciou_plugin.mmdet.config.parts import as_names, lookup

LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
# Parts of a model whose `num_classes`, if any, counts something else than the objects' classes.
_OTHER_COUNTS = {"backbone", "neck", "rpn_head", "semantic_head", "teacher_config"}
_READING = ("load_data_list", "parse_data_info", "filter_data", "get_data_info")
_KEPT = ("pipeline", "filter_cfg", "test_mode", "indices", "max_refetch", "serialize_data", "return_classes")


def type_name(part: Mapping[str, Any]) -> str:
    """Without its scope or module: `ciou adapt` writes an imported class as a dotted path."""
    named = part.get("type")
    return str(getattr(named, "__name__", named)).rpartition(".")[2]


def _wrapped(dataset: ConfigDict) -> list[ConfigDict]:
    """The data sets that this one repeats, mixes or joins."""
    return [dataset.dataset] if "dataset" in dataset else dataset.get("datasets", [])


def leaves(dataset: ConfigDict) -> list[ConfigDict]:
    """The data sets that read files, under any wrappers."""
    return [leaf for each in _wrapped(dataset) for leaf in leaves(each)] or [dataset]


def leaves_of(cfg: Config, *loaders: str) -> list[ConfigDict]:
    return [leaf for name in loaders if cfg.get(name) for leaf in leaves(cfg[name].dataset)]


def _reads_alike(dataset: ConfigDict) -> bool:
    """Whether all its files are read as `CocoDataset` reads them, and are then treated alike."""
    if parts := _wrapped(dataset):
        first, *others = (_reading(part, Path(), ()) for part in parts)
        return all(each == first for each in others) and all(map(_reads_alike, parts))
    found = lookup(dataset.get("type"), DATASETS)  # a subclass that only names its classes passes
    return all(getattr(found, method, None) is getattr(CocoDataset, method) for method in _READING)


def own_sources(loader: ConfigDict | None) -> tuple[Source, ...]:
    """The COCO files that a loader reads, if it treats them all alike, so that they can be joined into one."""
    if not (loader and _reads_alike(loader.dataset)):
        return ()
    return tuple(map(_source, leaves(loader.dataset)))


def _source(leaf: ConfigDict) -> Source:
    root = Path(leaf.get("data_root") or "")
    return Source(root / leaf.get("ann_file", ""), root / value_at(leaf, "data_prefix.img", ""))


def own_source(loader: ConfigDict | None) -> Source | None:
    return sources[0] if len(sources := own_sources(loader)) == 1 else None


def own_classes(cfg: Config) -> tuple[str, ...] | None:
    """Those that the config names, or that its data set's class has in place of COCO's."""
    found = leaves_of(cfg, *LOADERS)
    built_in = [getattr(lookup(leaf.get("type"), DATASETS), "METAINFO", None) for leaf in found]
    for about in [*(leaf.get("metainfo") for leaf in found), *built_in]:
        if about and about is not CocoDataset.METAINFO and (classes := about.get("classes")):
            return as_names(classes)
    return None


def nested_dicts(node: Any) -> list[ConfigDict]:
    """Every dict in a section of a config, but for a model's parts that know nothing of the objects' classes."""
    return [part for key, part in sections(node) if _OTHER_COUNTS.isdisjoint(key.split("."))]


def iou_types(cfg: Config) -> tuple[IouType, ...]:
    parts = nested_dicts(cfg.model)
    if any(part.get("mask_iou_head") or part.get("panoptic_fusion_head") for part in parts):
        raise UserError("This model scores masks apart from boxes: run it with MMDetection's own tools.")
    if cfg.model.get("language_model"):
        raise UserError("This model needs text prompts beside its images: run it with MMDetection's own tools.")
    return ("bbox", "segm") if any(part.get("mask_head") or part.get("loss_mask") for part in parts) else ("bbox",)


def mask_loaders(cfg: Config) -> list[ConfigDict]:
    return [step for step in _training_steps(cfg) if step.get("with_mask")]


def _training_steps(cfg: Config) -> list[ConfigDict]:
    """Those of the training pipeline, and of any that a hook switches to for the last epochs."""
    return nested_dicts([cfg.get("train_dataloader"), cfg.get("custom_hooks")])


def class_count(cfg: Config) -> int | None:
    return next((part.num_classes for part in nested_dicts(cfg.model) if "num_classes" in part), None)


def set_class_count(cfg: Config, count: int) -> None:
    for part in nested_dicts(cfg.model):
        if "num_classes" in part:
            part.num_classes = count


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    """For a config that is to be used without our commands, which take the classes from the checkpoint."""
    if tuple(classes) == (own_classes(cfg) or CocoDataset.METAINFO["classes"]) and class_count(cfg) == len(classes):
        return
    set_class_count(cfg, len(classes))
    for leaf in leaves_of(cfg, *LOADERS):
        leaf.metainfo = {**value_at(leaf, "metainfo", {}), "classes": tuple(classes)}


def set_data(cfg: Config, train: Path, val: Path, classes: Sequence[str]) -> None:
    """Make the config read these clean files, so that its dump also works in MMDetection's own tools."""
    if any(step.get("with_seg") or type_name(step) == "LoadProposals" for step in _training_steps(cfg)):
        raise UserError(
            "This config trains on semantic maps or stored proposals, which a COCO file does not hold: "
            "write its CIoU config with `ciou adapt`, and train that with MMDetection's tools/train.py."
        )
    set_class_count(cfg, len(classes))
    for split, path in (("train", train), ("val", val), ("test", val)):
        if loader := cfg.get(f"{split}_dataloader"):
            loader.dataset = _reading(loader.dataset, path, classes)
        if cfg.get(f"{split}_evaluator"):
            cfg[f"{split}_evaluator"] = {"type": "CocoMetric", "ann_file": str(path), "metric": list(iou_types(cfg))}


def _reading(dataset: ConfigDict, path: Path, classes: Sequence[str]) -> ConfigDict:
    if "datasets" in dataset:
        return _reading(dataset.datasets[0], path, classes)
    if "dataset" in dataset:
        inner = _reading(dataset.dataset, path, classes)
        return ConfigDict(dataset, dataset=inner)  # ** would resolve imported classes
    return ConfigDict(
        {key: dataset[key] for key in _KEPT if key in dataset},
        type="CocoDataset",
        ann_file=str(path),
        data_prefix={"img": ""},
        metainfo={"classes": tuple(classes)},
    )


def test_loader(cfg: Config) -> ConfigDict:
    if loader := cfg.get("test_dataloader") or cfg.get("val_dataloader"):
        return loader
    raise UserError("The config does not say how to prepare images for testing: give it a test_dataloader.")
