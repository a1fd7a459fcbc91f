"""An MMDetection config as a `Config`."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import mmcv
import mmdet
import mmengine
import torch
from mmcv.ops import batched_nms
from mmengine.device import get_device
from torch import Tensor

from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.config import Config, Summary
from ciou_plugin.hosts.detector import DetectorSettings
from ciou_plugin.hosts.keys import value_at
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.mmdet.config.options import check_key
from ciou_plugin.mmdet.config.parts import DetectorParts, custom_imports
from ciou_plugin.mmdet.config.reading import ZOO, base_files, config_path, read_file, settings
from ciou_plugin.mmdet.config.report import names_ours, report, stock_nms
from ciou_plugin.mmdet.config.swap import apply_swap
from ciou_plugin.mmdet.config.writing import short_text
from ciou_plugin.mmdet.engine import checkpoints, data, images
from ciou_plugin.mmdet.nms import is_ours

KEYS = {
    "weights": "load_from",
    "batch_size": "train_dataloader.batch_size",
    "rate": "optim_wrapper.optimizer.lr",
    "max_epochs": "train_cfg.max_epochs",
    "max_iter": "train_cfg.max_iters",
}


def soft_nms(boxes: Tensor, scores: Tensor, labels: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
    rows, keep = batched_nms(boxes, scores, labels, {"type": "soft_nms", **settings})
    return rows[:, 4], keep


class MMDetConfig(Config):
    host, keys, suffixes, zoo = "mmdet", KEYS, (".py",), ZOO.resolve()
    soft_nms = staticmethod(soft_nms)
    _bases = staticmethod(base_files)
    not_for_training = re.compile(r"model\.test_cfg\.|tta_|test_|custom_imports\.")

    def __init__(self, source: str) -> None:
        super().__init__(source, config_path(source), read_file(source))
        for holder in DetectorParts(self.cfg).nms_holders if names_ours(self.cfg.model) else ():
            if is_ours(holder.settings.get("nms")):  # its bases are not read again later
                holder.settings.stock_nms = stock_nms(self.cfg, holder)
        self.as_read = self.cfg.to_dict()

    def values(self) -> dict[str, str]:
        return {key: repr(value) for key, value in settings(self.cfg).items()}

    @cached_property
    def detector(self) -> DetectorSettings:
        return report(self.cfg)

    @cached_property
    def summary(self) -> Summary:
        cfg = self.cfg
        return Summary(
            iou_types=data.iou_types(cfg),
            train=data.own_sources(cfg.get("train_dataloader")),
            val=data.own_source(cfg.get("val_dataloader")),
            test=data.own_source(cfg.get("test_dataloader")),
            classes=data.own_classes(cfg),
            seed=value_at(cfg, "randomness.seed"),
            work_dir=Path(cfg.work_dir) if cfg.get("work_dir") else None,
            device=get_device(),
            versions={package.__name__: str(package.__version__) for package in (mmdet, mmcv, mmengine, torch)},
            initial_weights=checkpoints.initial_weights(cfg),
            imports=custom_imports(cfg),
            trains_on_masks=bool(data.mask_loaders(cfg)),
            raw_pixels=bool(images.Loading(cfg).raw_steps),
            remarks=tuple(_unused_settings(cfg)),
        )

    def _set_option(self, key: str, value: Any, parse: bool) -> None:
        check_key(self.cfg, key)
        with as_user_error(f"The option {key}={value} does not fit the config", "fix it"):
            value = mmengine.DictAction._parse_iterable(value) if parse else value
            if isinstance(value, str) and isinstance(value_at(self.cfg, key), float):
                raise UserError(f"The option {key}={value!r} puts text in place of a number: give a number.")
            self.cfg.merge_from_dict({key: value})

    def _apply(self, swap: Swap) -> list[str]:
        return apply_swap(self.cfg, swap, self.option_keys)

    def _set_classes(self, classes: Sequence[str]) -> None:
        data.set_classes(self.cfg, classes)

    def _fine_tune(self, weights: Path | None, epochs: int | None, batch_size: int | None) -> None:
        super()._fine_tune(weights, epochs, batch_size)
        if weights:
            self.cfg.resume = False

    def _use_tta(self) -> None:
        """Where the config defines no test-time augmentation, take a mirror image, as the host's test script does."""
        cfg, self.tta = self.cfg, True
        if "segm" in data.iou_types(cfg):
            raise UserError("MMDetection has no test-time augmentation for masks: drop `tta`.")
        merging = {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 100}
        cfg.tta_model = cfg.get("tta_model", {"type": "DetTTAModel", "tta_cfg": merging})
        if "tta_pipeline" not in cfg:
            *steps, _ = data.leaves(data.test_loader(cfg).dataset)[0].pipeline
            flips = [{"type": "RandomFlip", "prob": probability} for probability in (1.0, 0.0)]
            keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "flip", "flip_direction")
            pack = [{"type": "PackDetInputs", "meta_keys": keys}]
            cfg.tta_pipeline = [*steps, {"type": "TestTimeAug", "transforms": [flips, pack]}]

    def short_text(self, output: Path) -> str:
        return short_text(self, self.as_read, output)

    def listed_weights(self, path: Path) -> str | None:
        files = map(mmengine.load, path.parent.glob("metafile.y*ml"))
        listed = [model for each in files for model in (each if isinstance(each, list) else each.get("Models", ()))]
        return next((model.get("Weights") for model in listed if Path(model.get("Config", "")).name == path.name), None)


def _unused_settings(cfg: mmengine.Config) -> Iterator[str]:
    """Those that belong to MMDetection's own validation and test loops, which ours replace."""
    for name in ("val_dataloader", "test_dataloader"):
        if any(leaf.get("indices") is not None for leaf in data.leaves_of(cfg, name)):
            yield f"The indices in {name} are not used: every image is scored, so name fewer with `val_annotations`."
    if value_at(cfg, "default_hooks.visualization.draw"):
        yield "default_hooks.visualization draws nothing here: `show_dir` draws the detections of a test."


read_config = MMDetConfig
