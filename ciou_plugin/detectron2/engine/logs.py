"""Detectron2's logs and warnings: off the terminal, and into the work folder."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOGGERS = ("detectron2", "fvcore", "iopath", "py.warnings")


@contextmanager
def logging_to(path: Path | None) -> Iterator[None]:
    """Send the host's logs and Python's warnings to `path`, or nowhere."""
    handler = logging.NullHandler() if path is None else logging.FileHandler(path, encoding="utf-8")
    # On a full disk the log is cut short. It is the checkpoint's write that reports it.
    handler.handleError = lambda record: None  # type: ignore[method-assign]
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s"))
    loggers = [logging.getLogger(name) for name in LOGGERS]
    before = [(logger, logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: loggers[-1].warning("%s", message)
            yield
    finally:
        for logger, level, propagate in before:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
        with suppress(OSError):
            handler.close()
