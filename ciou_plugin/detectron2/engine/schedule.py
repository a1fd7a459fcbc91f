"""Fitting a config's schedule to `epochs` and `batch_size`."""

import math
from typing import Any

from ciou_plugin.detectron2.config.base import Detectron2Config
from ciou_plugin.hosts.schedule import Rescaling, new_rate


def fit_schedule(config: Detectron2Config, images: int) -> list[str]:
    """Change a config that is prepared for this many processes. Returns what was set."""
    keys, lines = config.keys, []
    if batch := config.batch_size:
        reason = f"`batch_size` {batch} leaves the learning rate as it is given."
        if not config.has_option(keys.rate) and config.get(keys.rate) is not None:
            settings = config.settings()
            rate, reason = new_rate(config.get(keys.rate), settings.optimizer, batch, [settings.batch_size])
            config.set(keys.rate, rate)
        config.set(keys.batch_size, batch)
        lines.append(reason)
    if config.epochs:
        before, settings = config.copy(), config.settings()
        scale = Rescaling(settings.max_iter, config.epochs, math.ceil(images / settings.batch_size))
        values: dict[str, Any] = {keys.lengths[0]: scale.new, **config.rescaled_rates(scale)}
        values |= {key: scale.interval(config.get(key)) for key in config.interval_keys if config.get(key)}
        for key, value in values.items():
            if not config.has_option(key):
                config.set(key, value)
        lines += [str(scale), *(f"  {change}" for change in config.changes_since(before))]
    return lines
