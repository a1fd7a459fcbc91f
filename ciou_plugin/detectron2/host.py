"""Detectron2 as the protocol's `Host`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import detectron2
import torch
from detectron2.utils import comm
from torch import nn

from ciou_plugin.detectron2.config.loading import load_config, open_config
from ciou_plugin.detectron2.config.report import report
from ciou_plugin.detectron2.config.yacs import default_values
from ciou_plugin.detectron2.engine import predict, zoo
from ciou_plugin.detectron2.engine import train as trainer
from ciou_plugin.detectron2.engine.checkpoints import BY_ENDINGS, Checkpoint
from ciou_plugin.detectron2.engine.data import catalog_classes, catalog_sources
from ciou_plugin.detectron2.engine.logs import logging_to
from ciou_plugin.files import write_text
from ciou_plugin.hosts.checkpoints import path_or_address
from ciou_plugin.hosts.keys import as_text
from ciou_plugin.hosts.protocol import Description, Detector, Job, Training
from ciou_plugin.hosts.schedule import schedule_flags

DEFAULT_OUTPUT_DIR = "./output"
_NOT_FOR_TRAINING = re.compile(
    r"MODEL\.CIOU\.NMS\.|MODEL\.\S*_TEST |TEST\.(AUG|DETECTIONS)"  # of a YAML config, and then of a LazyConfig
    r"|model\.(\S*\.)?(nms[. ]|test_\w+ |max_detections_per_image )"
)

soft_nms = None
zoo_weights = zoo.zoo_weights


@logging_to(None)
def describe(job: Job) -> Description:
    config = trainer.open_for_training(job)
    settings, val = config.settings(), catalog_sources(config.settings().test_sets)
    values = config.values() | {flag: str(value) for flag, value in schedule_flags(job).items()}
    return Description(
        text=as_text(values),
        values=values,
        initial_weights=(path_or_address(settings.weights.removesuffix(BY_ENDINGS)),) if settings.weights else (),
        iou_types=("bbox", "segm") if settings.masks else ("bbox",),
        train=catalog_sources(settings.train_sets),
        val=val[0] if len(val) == 1 else None,
        classes=catalog_classes(settings.test_sets),
        seed=settings.seed if settings.seed >= 0 else None,
        work_dir=None if settings.output_dir == DEFAULT_OUTPUT_DIR else Path(settings.output_dir),
        detector=report(config),
        device=predict.usable_device(settings.device),
        lost_options=config.lost_options,
        versions={"detectron2": detectron2.__version__, "torch": str(torch.__version__)},
        changes=tuple(config.changes),
    )


def training_lines(text: str) -> set[str]:
    """Defaults are left out, as a later Detectron2 or ciou-plugin adds keys to every YAML config."""
    lines = set(text.splitlines()) - set(as_text(default_values()).splitlines())
    return {line for line in lines if not _NOT_FOR_TRAINING.match(line)}


@logging_to(None)
def checkpoint_classes(checkpoint: Path) -> tuple[str, ...]:
    return Checkpoint(checkpoint).classes


@logging_to(None)
def suffixes(config: str) -> tuple[str, ...]:
    return load_config(config).suffixes


@logging_to(None)
def adapt(job: Job, output: Path, classes: Sequence[str] | None = None) -> list[str]:
    config = open_config(job)
    if classes is not None:
        config.set_class_count(len(classes))
    write_text(output, config.short_text(output))
    return config.changes


def train(job: Job, training: Training) -> Path:
    rank = comm.get_rank()
    with logging_to(training.work_dir / (f"log.txt.rank{rank}" if rank else "log.txt")):  # as Detectron2 names them
        return trainer.train(job, training)


@logging_to(None)
def load(job: Job, checkpoint: Path, classes: Sequence[str] | None) -> Detector:
    return predict.load(job, checkpoint, classes)


@logging_to(None)
def traceable(job: Job, detector: Any) -> nn.Module:
    from ciou_plugin.detectron2.engine import export

    return export.traceable(open_config(job), detector.model)
