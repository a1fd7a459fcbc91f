"""Detectron2 as the protocol's `Host`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import detectron2
import torch
from detectron2.utils import comm

from ciou_plugin.detectron2.config.swap import open_config
from ciou_plugin.detectron2.engine import predict
from ciou_plugin.detectron2.engine import train as trainer
from ciou_plugin.detectron2.engine.data import catalog_classes, catalog_source
from ciou_plugin.detectron2.engine.logs import logging_to
from ciou_plugin.errors import UserError
from ciou_plugin.files import write_text
from ciou_plugin.hosts.keys import check_options_survive
from ciou_plugin.hosts.protocol import Description, Detector, Job, Swap, Training

DEFAULT_OUTPUT_DIR = "./output"


@logging_to(None)
def describe(job: Job) -> Description:
    config = open_config(job)
    settings = config.settings()
    final = [site for site in config.sites() if site.nms_threshold is not None]
    return Description(
        text="\n".join(config.lines()) + "\n",
        iou_types=("bbox", "segm") if settings.masks else ("bbox",),
        train=catalog_source(settings.train_sets),
        val=catalog_source(settings.test_sets),
        classes=catalog_classes(settings.test_sets),
        seed=settings.seed if settings.seed >= 0 else None,
        work_dir=None if settings.output_dir == DEFAULT_OUTPUT_DIR else Path(settings.output_dir),
        nms_threshold=final[-1].nms_threshold if final else None,
        score_threshold=final[-1].score_threshold if final else None,
        versions={"detectron2": detectron2.__version__, "torch": str(torch.__version__)},
        changes=tuple(config.changes),
    )


@logging_to(None)
def adapt(job: Job, output: Path, strict: bool = False) -> list[str]:
    config = open_config(job)
    if strict and job.options:
        check_options_survive(job.options, open_config(replace(job, swap=Swap())).lines(), config.lines())
    if output.suffix not in config.suffixes:
        raise UserError(f"{output} must be of the same kind as {job.config}: end its name with {config.suffixes[0]}.")
    write_text(output, config.short_text(output))
    return config.changes or ["The config already has this loss and NMS."]


def train(job: Job, training: Training) -> Path:
    rank = comm.get_rank()
    with logging_to(training.work_dir / (f"log.txt.rank{rank}" if rank else "log.txt")):  # as Detectron2 names them
        return trainer.train(job, training)


@logging_to(None)
def load(job: Job, checkpoint: Path, classes: Sequence[str] | None) -> Detector:
    return predict.load(job, checkpoint, classes)
