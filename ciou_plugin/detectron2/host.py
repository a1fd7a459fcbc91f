"""Detectron2 as the protocol's `Host`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import detectron2
import torch
from detectron2.utils import comm

from ciou_plugin.detectron2.config.loading import load_config, open_config
from ciou_plugin.detectron2.config.report import report
from ciou_plugin.detectron2.engine import predict
from ciou_plugin.detectron2.engine import train as trainer
from ciou_plugin.detectron2.engine.data import catalog_classes, catalog_source
from ciou_plugin.detectron2.engine.logs import logging_to
from ciou_plugin.files import write_text
from ciou_plugin.hosts.checkpoints import path_or_address
from ciou_plugin.hosts.protocol import Description, Detector, Job, Training

DEFAULT_OUTPUT_DIR = "./output"
soft_nms = None


@logging_to(None)
def describe(job: Job) -> Description:
    config = open_config(job)
    settings = config.settings()
    return Description(
        text="\n".join(config.lines()) + "\n",
        values=config.values(),
        initial_weights=(path_or_address(settings.weights),) if settings.weights else (),
        iou_types=("bbox", "segm") if settings.masks else ("bbox",),
        train=catalog_source(settings.train_sets),
        val=catalog_source(settings.test_sets),
        classes=catalog_classes(settings.test_sets),
        seed=settings.seed if settings.seed >= 0 else None,
        work_dir=None if settings.output_dir == DEFAULT_OUTPUT_DIR else Path(settings.output_dir),
        detector=report(config),
        lost_options=config.lost_options,
        versions={"detectron2": detectron2.__version__, "torch": str(torch.__version__)},
        changes=tuple(config.changes),
    )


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
