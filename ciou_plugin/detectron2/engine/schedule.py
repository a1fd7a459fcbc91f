"""Fitting a config's schedule to `epochs` and `batch_size`."""

import math

from ciou_plugin.detectron2.config.base import Detectron2Config
from ciou_plugin.hosts.schedule import Rescaling, new_rate


def fit_schedule(config: Detectron2Config, images: int) -> list[str]:
    """Change a config that is prepared for this many processes. Returns what was set."""
    keys, lines = config.keys, []
    if batch := config.batch_size:
        reason = f"`batch_size` {batch} leaves the learning rate as it is given."
        if not config.has_option(keys["rate"]) and (rate := config.setting("rate")) is not None:
            optimizer = str(config.setting("optimizer", "SGD"))
            rate, reason = new_rate(rate, optimizer, batch, [config.setting("batch_size")])
            config.set(keys["rate"], rate)
        config.set(keys["batch_size"], batch)
        lines.append(reason)
    if config.epochs:
        before, epoch = config.copy(), math.ceil(images / config.setting("batch_size"))
        scale = Rescaling(config.setting("max_iter"), config.epochs, epoch)
        values = {keys["max_iter"]: scale.new, **config.rescaled_rates(scale)}
        for name in filter(config.setting, ("eval_period", "checkpoint_period")):
            values[keys[name]] = scale.interval(config.setting(name))
        for key, value in values.items():
            if not config.has_option(key):
                config.set(key, value)
        lines += [str(scale), *(f"  {change}" for change in config.changes_since(before))]
    return lines
