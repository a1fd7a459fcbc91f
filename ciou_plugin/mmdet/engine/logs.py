"""Keeping MMEngine's logs off the terminal, and each in its own run's file."""

from __future__ import annotations

import logging
import sys

_NOISE = (
    "will be deprecated in future",
    "metainfo from the resumed checkpoint",
    "Advance dataloader",
    "No pre-trained weights",  # for a backbone, whose weights then come with the whole model's
)


def show_only_warnings(logger: logging.Logger) -> None:
    for handler in logger.handlers:
        if not isinstance(handler, logging.FileHandler) and isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
            handler.setLevel(max(handler.level, logging.WARNING))
            handler.addFilter(lambda record: not any(noise in record.getMessage() for noise in _NOISE))


def close_file(logger: logging.Logger) -> None:
    """MMEngine goes on using the latest logger, whose file belongs to one run alone."""
    for handler in [each for each in logger.handlers if isinstance(each, logging.FileHandler)]:
        logger.removeHandler(handler)
        handler.close()
