"""Putting `ClusterNMS` into a config, and the host's NMS back.

Beside each `nms` that it replaces, a config keeps the host's own as `stock_nms`. MMDetection never reads that key,
and it survives the dump in a work folder or a checkpoint, which `_base_` does not.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path
from typing import Any

from mmdet.models.dense_heads import SSDHead, YOLACTHead
from mmengine import Config

from ciou_plugin.mmdet.config.parts import Anatomy, Part
from ciou_plugin.mmdet.config.writing import literal
from ciou_plugin.mmdet.nms import from_config, is_ours
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions


def obstacle(anatomy: Anatomy) -> str:
    """Why the detector cannot take the NMS. Empty where it can."""
    if reason := anatomy.obstacle("no_nms"):
        return reason
    if anatomy.test_cfg is None or not (anatomy.test_cfg.settings.get("nms") or _is_yolact(anatomy)):
        return f"the config gives {anatomy.heads[-1].name} no test_cfg with an nms"
    return ""


def swap_nms(cfg: Config, anatomy: Anatomy, options: NMSOptions) -> Iterator[str]:
    """Change the final NMS and that of test-time augmentation, and yield a line for each change."""
    final, *others = _sites(cfg, anatomy)
    head, is_default = anatomy.heads[-1], options == RECIPE_NMS
    if issubclass(head.cls, YOLACTHead | SSDHead):  # one ignores `nms`, and the other cannot predict in release 3.3.0
        yield from head.extend()
    options = options.reaching(final.settings.get("score_thr"))
    if options.merge_threshold is not None and head.get("score_voting"):
        options = replace(options, merge_threshold=None)
        yield f"No merging: {head.name} already moves its boxes by score voting."
    if options.decay is not None and (reason := anatomy.obstacle("no_decay")):
        options = _without_decay(options, threshold(cfg, final) if is_default else None)
        yield f"No score decay: {reason}."
    yield from _set(cfg, final, options)
    for site in others:
        if options.decay is not None:
            yield f"No score decay in {site.path}: each view's scores have decayed already."
        own = is_default or options.decay is not None  # with decay, the threshold does not say what is dropped
        yield from _set(cfg, site, _without_decay(options, threshold(cfg, site) if own else None))


def restore_nms(cfg: Config, anatomy: Anatomy) -> Iterator[str]:
    for site in _sites(cfg, anatomy):
        if is_ours(site.settings.get("nms")):
            site.settings.nms = stock = _stock(cfg, site)
            yield f"{site.path}.nms: ClusterNMS -> {literal(stock) if stock else 'Fast NMS'}."


def threshold(cfg: Config, site: Part) -> float | None:
    """The IoU threshold of the host's own NMS. YOLACT has it in `test_cfg` itself, and soft NMS may have none."""
    stock = _stock(cfg, site) or site.settings
    return stock.get("iou_threshold", stock.get("iou_thr"))


def _is_yolact(anatomy: Anatomy) -> bool:
    return issubclass(anatomy.heads[-1].cls, YOLACTHead)


def _sites(cfg: Config, anatomy: Anatomy) -> list[Part]:
    """The dicts that hold an `nms`: the final one's first."""
    assert anatomy.test_cfg is not None
    augmented = Part("tta_model", cfg.get("tta_model") or {}).children("tta_cfg")
    return [anatomy.test_cfg, *(site for site in augmented if site.settings.get("nms"))]


def _without_decay(options: NMSOptions, iou_threshold: float | None) -> NMSOptions:
    kept = {name: getattr(options, name) for name in ("criterion", "beta", "merge_threshold", "max_num")}
    return NMSOptions(iou_threshold=options.iou_threshold if iou_threshold is None else iou_threshold, **kept)


def _set(cfg: Config, site: Part, options: NMSOptions) -> Iterator[str]:
    old, defaults = site.settings.get("nms") or {}, asdict(NMSOptions())
    new = {"type": "ClusterNMS", **{name: value for name, value in asdict(options).items() if value != defaults[name]}}
    for name in ("class_agnostic", "max_num"):  # the user's choices, which mean the same in both
        if old.get(name) not in (None, -1):
            new.setdefault(name, old[name])
    if new != old:
        site.settings.nms, site.settings.stock_nms = new, _stock(cfg, site)
        yield f"{site.path}.nms: {old.get('type', 'nms') if old else 'Fast NMS'} -> {literal(new)}."


def _stock(cfg: Config, site: Part) -> dict[str, Any] | None:
    """The host's NMS: the site's own, the one noted beside ours, a base config's, or plain NMS at our threshold."""
    settings = site.settings
    if not is_ours(nms := settings.get("nms")):
        # mmcv looks a name up among its own functions, so a function must not be written out as a dotted path.
        return {**nms, "type": nms["type"].__name__} if nms and callable(nms.get("type")) else nms
    if "stock_nms" in settings:
        return settings.stock_nms
    for base in _bases(cfg):
        if inherited := reduce(lambda node, key: node.get(key) or {}, site.path.split("."), base):
            return _stock(base, Part(site.path, inherited))
    ours = from_config(settings.nms)
    shared = {"class_agnostic": ours.class_agnostic, "max_num": ours.options.max_num}
    return {"type": "nms", "iou_threshold": ours.options.iou_threshold, **{k: v for k, v in shared.items() if v}}


def _bases(cfg: Config) -> Iterator[Config]:
    for name in Config._get_base_files(cfg.filename) if cfg.filename and Path(cfg.filename).is_file() else ():
        yield Config.fromfile(Config._get_cfg_path(name, cfg.filename)[0], import_custom_modules=False)
