"""Detectron2's logs and warnings: off the terminal, into the work folder and to TensorBoard."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from detectron2.engine.hooks import PeriodicWriter
from detectron2.utils.events import CommonMetricPrinter, EventStorage, TensorboardXWriter

from ciou_plugin.data.records import IouType
from ciou_plugin.detectron2.config.base import Settings
from ciou_plugin.evaluation.metrics import Scores
from ciou_plugin.hosts.protocol import Training

LOGGERS = ("detectron2", "fvcore", "iopath", "py.warnings")


class _LogFile(logging.FileHandler):
    """On a full disk the log is cut short. It is the checkpoint's write that reports it."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass


@contextmanager
def logging_to(path: Path | None) -> Iterator[None]:
    """Send the host's logs and Python's warnings to `path`, or nowhere."""
    handler = logging.NullHandler() if path is None else _LogFile(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s"))
    loggers = [logging.getLogger(name) for name in LOGGERS]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: loggers[-1].warning("%s", message)
            yield
    finally:
        for logger, (level, propagate) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
        with suppress(OSError):
            handler.close()


def log_writer(settings: Settings, training: Training) -> PeriodicWriter:
    board = [TensorboardXWriter(str(training.work_dir))] if settings.draws_pictures or training.tensorboard else []
    return PeriodicWriter([CommonMetricPrinter(settings.max_iter), *board], settings.log_period)


def write_scores(scores: Mapping[IouType, Scores], iteration: int, work_dir: Path) -> None:
    """To TensorBoard, in percent and under the names that Detectron2's evaluator gives them."""
    with EventStorage(iteration) as storage, closing(TensorboardXWriter(str(work_dir))) as writer:
        for iou_type, each in scores.items():
            known = {f"{iou_type}/{name}": 100 * value for name, value in each.summary.items() if value is not None}
            storage.put_scalars(**known, smoothing_hint=False)
        writer.write()
