"""Fitting a config's schedule to `epochs` and `batch_size`."""

import io
import math
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from mmengine import DATASETS, Config, ConfigDict, init_default_scope

from ciou_plugin.errors import UserError
from ciou_plugin.hosts import distributed
from ciou_plugin.hosts.config import Config as LoadedConfig
from ciou_plugin.hosts.keys import differences, sections, value_at
from ciou_plugin.hosts.schedule import Rescaling, check_shared, new_rate
from ciou_plugin.mmdet.engine.data import type_name

TIMES = ("begin", "end", "milestones", "T_max", "step_size", "periods", "total_steps", "by_epoch")  # of a scheduler
LONGEST_AVERAGE = 1 / 50  # of the run, as in YOLOX on COCO. Averaged weights would otherwise stay near the initial ones
OWN_WARM_UPS = {"BoxInstMaskHead": 10_000, "DropBlock": 2000}  # their defaults


def fit_schedule(config: LoadedConfig) -> list[str]:
    """Change a config that already names its data. Returns what was set."""
    cfg = config.cfg
    if (config.epochs or config.batch_size) and not (cfg.get("train_cfg") and cfg.get("train_dataloader")):
        raise UserError("The config has no schedule to change: give it a train_cfg and a train_dataloader.")
    return _fit_batch_size(config) + (_fit_length(config, config.epochs) if config.epochs else [])


def _fit_batch_size(config: LoadedConfig) -> list[str]:
    """A config's rate goes with its own batch size, and with the total of the GPUs that it was published for."""
    cfg, keys, batch, processes = config.cfg, config.keys, config.batch_size, distributed.count()
    own, rate = value_at(cfg, keys["batch_size"], 1), value_at(cfg, keys["rate"])
    published, is_scaled = value_at(cfg, "auto_scale_lr.base_batch_size"), value_at(cfg, "auto_scale_lr.enable")
    if not batch:
        if is_scaled or config.has_option(keys["rate"]) or published in (None, total := own * processes):
            return []
        return [f"The learning rate is for {published} images in a step, not {total}: `auto_scale_lr` scales it."]
    check_shared(batch, processes)
    cfg.train_dataloader.batch_size = batch // processes
    if is_scaled:
        return [f"`batch_size` {batch} leaves the learning rate to MMDetection's auto_scale_lr."]
    if config.has_option(keys["rate"]) or not rate:
        return [f"`batch_size` {batch} leaves the learning rate as it is given."]
    optimizer = cfg.optim_wrapper.optimizer
    optimizer.lr, reason = new_rate(rate, type_name(optimizer), batch, (own, published or own))
    for path, scheduler in _schedulers(cfg):
        for key in ("eta_min", "eta_max", "min_value") if type_name(scheduler).endswith("LR") else ():
            if isinstance(scheduler.get(key), float) and not config.has_option(f"{path}.{key}"):
                scheduler[key] *= optimizer.lr / rate  # these are rates, not shares of one
    return [reason]


def _fit_length(config: LoadedConfig, epochs: int) -> list[str]:
    cfg, loop, before = config.cfg, config.cfg.train_cfg, config.values()
    for path, dataset in sections(cfg.train_dataloader, "train_dataloader"):
        if type_name(dataset) == "RepeatDataset":  # an epoch of several passes
            _set(config, path, {"times": 1})
    epoch = _iterations_in_epoch(cfg)
    scale = Rescaling(loop.max_epochs * epoch if "max_epochs" in loop else loop.max_iters, epochs, epoch)
    # YOLOX holds its lowest rate through its last epochs, in which the batch-norm statistics converge.
    for _, hook in sections(cfg.get("custom_hooks")):
        old, new = _last_epochs(hook, scale)
        if new and old * epoch < scale.old:
            scale = replace(scale, closing=(scale.old - old * epoch, scale.new - new * epoch))
            break
    edits = [("train_cfg", _loop(loop, scale)), *_rescaled_schedulers(config, scale)]
    for name in ("default_hooks", "custom_hooks", "model"):
        edits += [(path, _rescaled_part(path, part, scale)) for path, part in sections(cfg.get(name), name)]
    for path, values in edits:
        _set(config, path, values)
    return [str(scale), *(f"  {line}" for line in differences(before, config.values()))]


def _set(config: LoadedConfig, path: str, values: dict[str, Any]) -> None:
    """Put those values into a section that no option has set."""
    for key, value in values.items():
        if not config.has_option(f"{path}.{key}"):
            value_at(config.cfg, path)[key] = value


def _iterations_in_epoch(cfg: Config) -> int:
    """Only the built data set knows how many images its filters leave."""
    init_default_scope(cfg.default_scope)
    loader = cfg.train_dataloader
    with redirect_stdout(io.StringIO()):
        images = math.ceil(len(DATASETS.build(loader.dataset)) / distributed.count())
    whole = math.floor if (loader.get("batch_sampler") or loader).get("drop_last") else math.ceil
    return loader.get("num_batch_per_epoch") or max(whole(images / loader.get("batch_size", 1)), 1)


def _last_epochs(hook: ConfigDict, scale: Rescaling) -> tuple[int, int]:
    """YOLOX's, before and after. Its hook switches one epoch earlier than they say, so one is kept for mosaics."""
    old = hook.get("num_last_epochs", 15 if type_name(hook) == "YOLOXModeSwitchHook" else 0)
    return old, min(max(scale.in_proportion(old), 1), max(scale.epochs - 2, 0), old * scale.epochs)


def _interval(scale: Rescaling, interval: int, by_epoch: bool) -> int:
    return round(scale.interval(interval * scale.epoch) / scale.epoch) if by_epoch else scale.interval(interval)


def _loop(loop: ConfigDict, scale: Rescaling) -> dict[str, Any]:
    by_epoch = "max_epochs" in loop
    length, last, usual = ("max_epochs", scale.epochs, 1) if by_epoch else ("max_iters", scale.new, 1000)
    values: dict[str, Any] = {length: last}
    values["val_interval"] = min(_interval(scale, loop.get("val_interval", usual), by_epoch), last)
    if "val_begin" in loop:
        values["val_begin"] = min(scale.in_proportion(loop.val_begin), last)
    if stages := loop.get("dynamic_intervals"):
        values["dynamic_intervals"] = [
            (scale.in_proportion(start), _interval(scale, interval, by_epoch)) for start, interval in stages
        ]
    return values


def _schedulers(cfg: Config) -> list[tuple[str, ConfigDict]]:
    """A config has one, a list of them, or a list for each optimizer."""
    return [(path, part) for path, part in sections(cfg.get("param_scheduler"), "param_scheduler") if "type" in part]


def _is_warm_up(scheduler: ConfigDict) -> bool:
    name = type_name(scheduler)
    rises = name == "LinearLR" and scheduler.get("start_factor", 1 / 3) < scheduler.get("end_factor", 1)
    return "end" in scheduler and not scheduler.get("begin") and (rises or "Warmup" in name or name == "ConstantLR")


def _rescaled_schedulers(config: LoadedConfig, scale: Rescaling) -> Iterator[tuple[str, dict[str, Any]]]:
    """All come to count iterations, as a few epochs are too coarse for a warm-up and two decay steps."""
    schedulers = _schedulers(config.cfg)
    for path, scheduler in schedulers:
        if "Plateau" in type_name(scheduler) or any(config.has_option(f"{path}.{key}") for key in TIMES):
            continue
        by_epoch = scheduler.get("by_epoch", True)
        unit = scale.epoch if by_epoch else 1
        # On few images, a warm-up that is counted in iterations may outlast those that are counted in epochs.
        alike = [each for _, each in schedulers if each.get("by_epoch", True) == by_epoch]
        ends = [each.end * unit for each in alike if _is_warm_up(each)]
        counts_as_loop = by_epoch == ("max_epochs" in config.cfg.train_cfg)
        warm_up = max((end for end in ends if end < scale.old or not counts_as_loop), default=0)
        yield path, _rescaled(scheduler, replace(scale, old_warm_up=warm_up), unit)


def _rescaled(scheduler: ConfigDict, scale: Rescaling, unit: int) -> dict[str, Any]:
    old_begin = scheduler.get("begin", 0) * unit
    begin = scale.point(old_begin)
    values: dict[str, Any] = {"by_epoch": False, "begin": begin}
    if scheduler.get("convert_to_iter_based"):
        values["convert_to_iter_based"] = False
    if "end" in scheduler or begin >= scale.new:
        values["end"] = max(scale.point(scheduler.get("end", 0) * unit), begin + 1)
    old_end = scheduler["end"] * unit if "end" in scheduler else scale.old
    stretch = unit * max(scale.point(old_end) - begin, 1) / max(old_end - old_begin, 1)
    for key in scheduler.keys() & {"T_max", "total_steps", "step_size"}:
        values[key] = scheduler[key] and max(round(scheduler[key] * stretch), 1)
    if "milestones" in scheduler:
        points = scale.milestones(old_begin + each * unit for each in scheduler.milestones)
        values["milestones"] = [point - begin for point in points]
    if "periods" in scheduler:
        values["periods"] = [math.ceil(period * stretch) for period in scheduler.periods]
    if type_name(scheduler).startswith("Exponential"):
        values["gamma"] = scheduler.gamma ** (1 / stretch)
    return values


def _rescaled_part(path: str, part: ConfigDict, scale: Rescaling) -> dict[str, Any]:
    """The new times of a hook, or of a part of the model. Their names say which they are, in other toolboxes too."""
    numbers = {key for key, value in part.items() if isinstance(value, int | float)}
    values: dict[str, Any] = dict.fromkeys(numbers & {"max_epochs", "total_epochs"}, scale.epochs)
    for key in numbers & {"switch_epoch", "begin_epoch", "initial_epoch", "warmup_epochs"}:
        values[key] = min(scale.in_proportion(part[key]), scale.epochs - 1)
    for key in numbers & {"begin_iter", "save_begin"}:
        values[key] = scale.in_proportion(part[key])
    if warm_up := part.get("warmup_iters", OWN_WARM_UPS.get(type_name(part))):
        values["warmup_iters"] = max(min(scale.in_proportion(warm_up), scale.new), 1)
    old, new = _last_epochs(part, scale)
    if old:
        values["num_last_epochs"] = new
    if path == "default_hooks.checkpoint" and "interval" in numbers:
        values["interval"] = _interval(scale, part.interval, part.get("by_epoch", True))
    if type_name(part) == "EMAHook" and part.get("ema_type") != "StochasticWeightAverage":
        values |= _shorter_average(part, scale)
    return values


def _shorter_average(hook: ConfigDict, scale: Rescaling) -> dict[str, Any]:
    own, least = hook.get("momentum", 0.0002), min(hook.get("interval", 1) / (LONGEST_AVERAGE * scale.new), 0.5)
    if own >= least:
        return {}
    ramp = hook.get("gamma", 2000 if "ExpMomentum" in str(hook.get("ema_type")) else None)
    return {"momentum": float(f"{least:.2g}"), **({"gamma": math.ceil(ramp * own / least)} if ramp else {})}
