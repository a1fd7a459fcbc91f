"""MMDetection behind the host protocol."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mmcv
import mmdet
import mmengine
import torch
from mmcv.ops import batched_nms
from mmengine import Config
from mmengine.device import get_device
from torch import Tensor, nn

from ciou_plugin.errors import UserError
from ciou_plugin.hosts.keys import as_text, lost_options
from ciou_plugin.hosts.protocol import Description, Detector, Job, Training
from ciou_plugin.hosts.schedule import refuse_conflicts, schedule_flags
from ciou_plugin.mmdet.config.loading import config_path, load_config, settings
from ciou_plugin.mmdet.config.parts import custom_imports
from ciou_plugin.mmdet.config.report import check, report
from ciou_plugin.mmdet.config.swap import apply_swap
from ciou_plugin.mmdet.config.writing import write_config
from ciou_plugin.mmdet.engine import checkpoints, data, predict, zoo
from ciou_plugin.mmdet.engine import train as trainer

# We score with our own evaluator, always by class, on the data set's own annotation file.
_HARMLESS_EVALUATOR_KEYS = ("ann_file", "classwise")
_NOT_FOR_TRAINING = ("model.test_cfg.", "tta_", "test_", "custom_imports.")

zoo_weights = zoo.zoo_weights


def _prepared(job: Job) -> tuple[Config, list[str], list[str]]:
    """The job's config, which the caller may change, what the swap did to it, and the options that it replaced."""
    return copy.deepcopy(_prepare(job, config_path(job.config).read_bytes()))


@functools.lru_cache(maxsize=16)
def _prepare(job: Job, source: bytes) -> tuple[Config, list[str], list[str]]:
    for key in job.option_keys:
        if key.startswith(("val_evaluator.", "test_evaluator.")) and not key.endswith(_HARMLESS_EVALUATOR_KEYS):
            raise UserError(
                f"--cfg-options {key} would have no effect, as ciou scores with its own evaluator: drop it."
            )
        if key.startswith(("val_dataloader.", "test_dataloader.")) and key.endswith(".indices"):
            raise UserError(
                f"--cfg-options {key} would have no effect, as ciou scores every image: "
                "name a smaller file with --val-annotations."
            )
    lengths = ["train_cfg.max_epochs", "train_cfg.max_iters"]
    refuse_conflicts(job, weights=["load_from"], epochs=lengths, batch_size=["train_dataloader.batch_size"])
    cfg = copy.deepcopy(_loaded(job.config, job.options, source))
    if job.weights:
        cfg.load_from, cfg.resume = str(job.weights), False
    if job.tta:
        _complete_tta(cfg)
    before = settings(cfg) if job.options else {}
    changes = apply_swap(cfg, job.swap, job.option_keys)
    check(cfg)
    return cfg, changes, lost_options(job.option_keys, before, settings(cfg))


@functools.lru_cache(maxsize=16)
def _loaded(config: str, options: tuple[str, ...], _source: bytes) -> Config:
    """Parsing takes most of a second, and a comparison asks for one config under many swaps."""
    return load_config(config, options)


def _complete_tta(cfg: Config) -> None:
    """Where the config defines no test-time augmentation, take a mirror image, as MMDetection's test script does."""
    if "segm" in data.iou_types(cfg):
        raise UserError("MMDetection has no test-time augmentation for masks: drop --tta.")
    merging = {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 100}
    cfg.tta_model = cfg.get("tta_model", {"type": "DetTTAModel", "tta_cfg": merging})
    if "tta_pipeline" not in cfg:
        *steps, _ = data.leaves(data.test_loader(cfg).dataset)[0].pipeline
        flips = [{"type": "RandomFlip", "prob": probability} for probability in (1.0, 0.0)]
        keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "flip", "flip_direction")
        pack = [{"type": "PackDetInputs", "meta_keys": keys}]
        cfg.tta_pipeline = [*steps, {"type": "TestTimeAug", "transforms": [flips, pack]}]


def _unused_settings(cfg: Config) -> Iterator[str]:
    """Those that belong to MMDetection's own validation and test loops, which ours replace."""
    for name in ("val_dataloader", "test_dataloader"):
        if cfg.get(name) and any(leaf.get("indices") is not None for leaf in data.leaves(cfg[name].dataset)):
            yield f"The indices in {name} are not used: every image is scored, so name fewer with --val-annotations."
    if ((cfg.get("default_hooks") or {}).get("visualization") or {}).get("draw"):
        yield "default_hooks.visualization draws nothing here: `ciou test --show-dir DIR` draws the detections."


def describe(job: Job) -> Description:
    cfg, changes, lost = _prepared(job)
    values = settings(cfg) | schedule_flags(job)
    return Description(
        text=as_text({key: repr(value) for key, value in values.items()}),
        values=values,
        imports=tuple(custom_imports(cfg)),
        initial_weights=checkpoints.initial_weights(cfg),
        iou_types=data.iou_types(cfg),
        train=data.own_sources(cfg.get("train_dataloader")),
        val=data.own_source(cfg.get("val_dataloader")),
        test=data.own_source(cfg.get("test_dataloader")),
        classes=data.own_classes(cfg),
        seed=cfg.get("randomness", {}).get("seed"),
        work_dir=Path(cfg.work_dir) if cfg.get("work_dir") else None,
        detector=report(cfg),
        device=get_device(),
        lost_options=lost,
        versions={package.__name__: str(package.__version__) for package in (mmdet, mmcv, mmengine, torch)},
        trains_on_masks=bool(data.mask_loaders(cfg)),
        changes=[*changes, *_unused_settings(cfg)],
    )


def training_lines(text: str) -> set[str]:
    return {line for line in text.splitlines() if not line.startswith(_NOT_FOR_TRAINING)}


def checkpoint_classes(checkpoint: Path) -> tuple[str, ...]:
    return tuple(checkpoints.read(str(checkpoint))[1] or ())


def suffixes(config: str) -> tuple[str, ...]:
    load_config(config)
    return (".py",)


def adapt(job: Job, output: Path, classes: Sequence[str] | None = None) -> list[str]:
    cfg, changes, _ = _prepared(job)
    if classes is not None:
        data.set_classes(cfg, classes)
    return write_config(job.config, cfg, output, changes)


def train(job: Job, training: Training) -> Path:
    return trainer.train(job, _prepared(job)[0], training)


def load(job: Job, checkpoint: Path, classes: Sequence[str] | None) -> Detector:
    return predict.load(_prepared(job)[0], checkpoint, classes, job.tta)


def traceable(job: Job, detector: Any) -> nn.Module:
    from ciou_plugin.mmdet.engine import export

    return export.traceable(_prepared(job)[0], detector.model)


def soft_nms(boxes: Tensor, scores: Tensor, labels: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
    rows, keep = batched_nms(boxes, scores, labels, {"type": "soft_nms", **settings})
    return rows[:, 4], keep
