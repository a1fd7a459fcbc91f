"""Fitting a config's schedule to --epochs and --batch-size."""

from __future__ import annotations

import math
from typing import Any

from ciou_plugin.detectron2.config.base import Config
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.hosts.schedule import Rescaling, is_given, new_rate


def fit_schedule(config: Config, job: Job, images: int) -> list[str]:
    """Change a config that is prepared for this many processes. Returns what was set."""
    keys, lines = config.keys, []
    if job.batch_size:
        reason = f"--batch-size {job.batch_size} leaves the learning rate as it is given."
        if not is_given(keys.rate, job) and config.get(keys.rate) is not None:
            settings = config.settings()
            rate, reason = new_rate(config.get(keys.rate), settings.optimizer, job.batch_size, [settings.batch_size])
            config.set(keys.rate, rate)
        config.set(keys.batch_size, job.batch_size)
        lines.append(reason)
    if job.epochs:
        settings = config.settings()
        scale = Rescaling(settings.max_iter, job.epochs, math.ceil(images / settings.batch_size))
        values: dict[str, Any] = {keys.max_iter: scale.new, **config.rescaled_rates(scale)}
        values |= {key: scale.interval(config.get(key)) for key in keys.intervals if config.get(key)}
        config.changes.clear()
        for key, value in values.items():
            if not is_given(key, job):
                config.set(key, value)
        lines += [str(scale), *(f"  {change}" for change in config.changes)]
    return lines
